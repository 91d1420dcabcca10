"""The parts of a world. Importing a drift's file makes its name known to every model."""

from . import diffusion, rotation, adversary  # noqa: F401, I001
