"""`python -m gpubp`."""

import sys

from gpubp.cli import main

if __name__ == "__main__":
    sys.exit(main())
