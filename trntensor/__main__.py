"""`python -m trntensor`."""

import sys

from trntensor.cli import main

if __name__ == "__main__":
    sys.exit(main())
