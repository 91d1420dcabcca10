"""A differentiable simulator of on-line learning under concept drift.

The public names are listed in `__init__.pyi`, and each is loaded when it is first used.
"""

import os

import jax
import lazy_loader

from ._version import __version__ as __version__

# Plateaus grow from asymmetries of 10⁻⁵, which float32 cannot follow.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
