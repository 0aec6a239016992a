"""The same as `ipumae pretrain`."""

import sys

from ipumae.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
