"""`python -m manifoldnn` is the `manifoldnn` command."""

import sys

from manifoldnn.cli import main

if __name__ == "__main__":
    sys.exit(main())
