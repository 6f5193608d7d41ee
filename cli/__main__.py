"""For a Python whose scripts are not on PATH, as in ComfyUI's portable build."""

import sys

from . import main

sys.exit(main())
