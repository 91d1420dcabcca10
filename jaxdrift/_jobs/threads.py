"""Moved to `devices.py`."""

from .devices import in_parallel as in_parallel
