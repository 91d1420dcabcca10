"""A progress bar for long jobs."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

# Held while a bar is displayed, so that a job within a job shows no second one.
_BAR = threading.Lock()
# A job that ends sooner shows no bar, unless the user has asked for one.
_QUIET_SECONDS = 1


@contextlib.contextmanager
def progress_bar(label: str, total: float, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a bar on standard error.

    With `show=None` the bar appears on a terminal or in a notebook, after the first second.
    """
    if show is False or not _BAR.acquire(blocking=False):
        yield lambda _: None
        return
    try:
        yield from _rich_bar(label, total, show)
    finally:
        _BAR.release()


def _rich_bar(label: str, total: float, show: bool | None) -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # Rich draws in a notebook only with ipywidgets.
    hidden = not (show or (find_spec("ipywidgets") if console.is_jupyter else console.is_terminal))
    bar = Progress(console=console, transient=not show, disable=hidden)
    task = bar.add_task(label, total=total)
    appears = time.monotonic() + (0 if show else _QUIET_SECONDS)

    def tick(amount: float) -> None:
        if time.monotonic() >= appears:
            bar.start()
        bar.advance(task, amount)

    try:
        yield tick
    finally:
        if bar.live.is_started:
            bar.stop()
