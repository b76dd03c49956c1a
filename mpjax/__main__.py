"""`python -m mpjax`."""

import sys

from mpjax._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
