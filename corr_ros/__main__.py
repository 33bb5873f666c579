"""`python -m corr_ros` is the `corr-ros` command."""

import sys

from corr_ros.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
