"""Spares Python's garbage collector the work that finds nothing."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def pause_collection() -> Iterator[None]:
    """Puts off the search for cycles until the block ends.

    A trace makes millions of objects that stay alive, and the collector would walk through them
    and all of JAX again and again. Of overlapping pauses, only the first turns it on again.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
