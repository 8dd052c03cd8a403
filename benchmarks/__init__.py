"""Run with ``python -m benchmarks``. README.md here has the method and the figures."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the harness
