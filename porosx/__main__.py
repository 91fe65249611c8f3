"""`python -m porosx`."""

import sys

from porosx.cli import main

if __name__ == "__main__":
    sys.exit(main())
