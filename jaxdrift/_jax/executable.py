"""See `program.py`."""

from .program import Frame as Frame
