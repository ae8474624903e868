"""`python -m fuselane` lists the back ends found, and why any other is missing."""

import sys

from . import FuselaneError, info

try:
    print(info())
except (FuselaneError, ValueError) as error:
    sys.exit(f"fuselane: {error}")
