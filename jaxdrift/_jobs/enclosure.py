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
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    cancelled: threading.Event = field(default_factory=threading.Event)
    # The simulations that the cell has begun, traced ones too.
    jobs: list[Job] = field(default_factory=list)


ENCLOSURE: contextvars.ContextVar[Enclosure | None] = contextvars.ContextVar("cell", default=None)


@contextlib.contextmanager
def within(enclosure: Enclosure) -> Iterator[Enclosure]:
    token = ENCLOSURE.set(enclosure)
    try:
        yield enclosure
    finally:
        ENCLOSURE.reset(token)
