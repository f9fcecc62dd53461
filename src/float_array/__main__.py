"""`python -m float_array`."""

import sys

from float_array.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
