"""Figures of results.

Each function draws on `ax` (a new one by default), returns it, and changes no global setting.
Series differ in line style or marker as well as in colour, so that they can be told apart in grey.
"""

from ._plot.best_schedules import schedules
from ._plot.diagrams import branches
from ._plot.maps import path, sweep
from ._plot.over_time import curves, overlaps

__all__ = ["branches", "curves", "overlaps", "path", "schedules", "sweep"]
