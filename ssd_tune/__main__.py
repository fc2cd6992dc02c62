"""`python -m ssd_tune` is `ssd-tune`. From the root of a checkout it needs no installation."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    if (root / "runtime" / "ssd_runtime").is_dir():
        sys.path[:0] = [str(root / "runtime"), str(root / "kernels")]

    from ssd_tune.cli.main import main

    sys.exit(main())
