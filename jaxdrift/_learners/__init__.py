"""The built-in learners. `AbstractModel` is exported from here so that the drifts load with it."""

from .. import _worlds  # noqa: F401
from .._core.model import AbstractModel as AbstractModel
