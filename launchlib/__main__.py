"""``python -m launchlib``."""

import sys

from launchlib.cli import main

if __name__ == "__main__":
    sys.exit(main())
