"""The learners. A user's own gets its base class from here, where the worlds are loaded too."""

from .. import _worlds  # noqa: F401
from .._core.model import AbstractModel as AbstractModel
