"""A differentiable simulator of on-line learning under concept drift.

The public names are listed in `__init__.pyi`, and each is loaded when it is first used.
"""

import sys
from pathlib import Path

import lazy_loader

from ._base.precision import enable_float64
from ._base.version import __version__ as __version__

# The command line does this when a command runs, so that --help need not wait for JAX.
if "jax" in sys.modules or Path(*sys.argv[:1]).stem != "jaxdrift":
    enable_float64()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
