"""Lets a simulation within a sweep's cell share the sweep's checkpoint and its cancellation."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from .checkpoint import Checkpoint
from .job import Job


@dataclass(frozen=True)
class Enclosure:
    """What a sweep lends to the simulations of one cell."""

    checkpoint: Checkpoint | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
    # The simulations that the cell has begun, traced ones too.
    jobs: list[Job] = field(default_factory=list)


# The enclosure of the cell that is being evaluated, or None outside a sweep.
ENCLOSURE: contextvars.ContextVar[Enclosure | None] = contextvars.ContextVar("cell", default=None)


@contextlib.contextmanager
def enclose(enclosure: Enclosure) -> Iterator[Enclosure]:
    token = ENCLOSURE.set(enclosure)
    try:
        yield enclosure
    finally:
        ENCLOSURE.reset(token)
