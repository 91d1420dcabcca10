"""Drifts, tasks and input spectra. Importing a drift's file registers its name for `drift=`."""

from . import random_walk, rotation, adversary  # noqa: F401, I001
