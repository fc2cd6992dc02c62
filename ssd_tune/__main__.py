"""`python -m ssd_tune` is `ssd-tune`."""

import sys

from ssd_tune.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
