"""Figures of results.

Each function but `explore` draws on `ax` (a new one by default), and returns it. None changes a
global setting.
Series differ in line style or marker as well as in colour, so that they can be told apart in grey.
"""

from ._plot.best_schedules import schedules
from ._plot.diagrams import branches
from ._plot.maps import path, sweep
from ._plot.over_time import curves, overlaps
from ._plot.sliders import explore

__all__ = ["branches", "curves", "explore", "overlaps", "path", "schedules", "sweep"]
