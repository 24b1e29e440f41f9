"""`python -m torchxb`."""

import sys

from torchxb._cli import main

if __name__ == "__main__":
    sys.exit(main())
