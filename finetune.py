"""The same as `ipumae finetune`."""

import sys

from ipumae.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
