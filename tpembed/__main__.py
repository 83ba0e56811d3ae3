"""`python -m tpembed`."""

import sys

from tpembed._cli import main

sys.exit(main())
