"""Makes a checkout importable as `ipumae` with nothing installed."""

import os
import sys

if __name__ == "__main__":
    from ipumae.__main__ import main

    sys.exit(main())
else:
    __path__ = [os.path.dirname(os.path.abspath(__file__))]
