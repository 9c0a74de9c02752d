import sys
from pathlib import Path

from setuptools import setup

if "sdist" in sys.argv:
    setup()  # Needs no PyTorch.
else:
    sys.path.insert(0, str(Path(__file__).parent))
    from build_support.extension import setup_arguments

    setup(**setup_arguments())
