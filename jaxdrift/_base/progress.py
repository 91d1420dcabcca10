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
def progress_bar(
    label: str, total: float | None, show: bool | None, by_itself: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a bar on standard error. `total` is None if it is unknown.

    With `show=None` the bar appears on a terminal or in a notebook, after the first second. It
    does so when it is next advanced, or `by_itself` for work that is one compiled program.
    """
    if show is False or not _BAR.acquire(blocking=False):
        yield lambda _: None
        return
    try:
        yield from _rich_bar(label, total, show, by_itself)
    finally:
        _BAR.release()


def _rich_bar(
    label: str, total: float | None, show: bool | None, by_itself: bool
) -> Iterator[Callable[[float], None]]:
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

    timer = threading.Timer(appears - time.monotonic(), bar.start)
    if by_itself and not hidden:
        timer.start()
    try:
        yield tick
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        if bar.live.is_started:
            bar.stop()
