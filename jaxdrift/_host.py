"""The machine's side of long jobs: cores, memory and a progress bar."""

import collections
import contextlib
import functools
import math
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import jax
import psutil

from . import _cgroups

T = TypeVar("T")

# Held while a bar is up: a job within a job shows none of its own.
_BAR = threading.Lock()
# JAX's context managers that decide where and how a program runs. Each holds for one thread only.
_SETTINGS = "default_device", "enable_x64", "default_matmul_precision", "debug_nans", "disable_jit"


def backend() -> str:
    """The kind of device that programs go to here and now: "cpu", "gpu" or "tpu"."""
    chosen = jax.config.values["jax_default_device"]
    return getattr(chosen, "platform", chosen or jax.default_backend())


def is_accelerated() -> bool:
    return backend() != "cpu"


def local_devices() -> list[Any]:
    """This process's devices of that kind."""
    return jax.local_devices(backend=backend())


def on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Makes the CPU the default device, unless the user has chosen one or has shut the CPU out."""
    if jax.default_backend() != "cpu" and jax.config.values["jax_default_device"] is None:
        with contextlib.suppress(RuntimeError):
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def cores() -> int:
    """How many threads should feed the device."""
    if is_accelerated():
        return 1
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return math.ceil(min(count or 1, _cgroups.core_limit()))


def processor() -> str:
    """Tells apart CPUs with other instructions. Only Linux lists them; elsewhere the host does."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else ""
    kind = [x for x in first.splitlines() if x.startswith(("model", "flags", "Features", "CPU p"))]
    return "\n".join([platform.machine(), *(kind or [platform.node()])])


def compiler_options() -> dict[str, Any]:
    return {} if is_accelerated() else _cpu_options()


@functools.cache
def _cpu_options() -> dict[str, Any]:
    """Those that make small loops faster, if this version of XLA still has them."""
    options = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_multi_thread_eigen": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def check_memory(what: str, needed: float, advice: str) -> None:
    limit = (local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    limit = min(limit, psutil.virtual_memory().total)
    if _cgroups.memory_limit() < limit:
        # There is no swap to fall back on, so what the process holds already counts.
        limit = max(0, _cgroups.memory_limit() - psutil.Process().memory_info().rss)
    if needed > limit:
        raise ValueError(
            f"{what} would need about {needed / 2**30:,.1f} GiB of memory, and this process can "
            f"have {limit / 2**30:,.1f} GiB; {advice}"
        )


def in_parallel(
    work: Callable[[T, threading.Event], Any],
    items: Iterable[T],
    workers: int,
    collect: Callable[[T, Any], None] = lambda item, result: None,
) -> None:
    """Calls `work` for each item, and `collect` with the results in order.

    After a failure or Ctrl-C the event asks the others to stop.
    """
    cancelled, pending = threading.Event(), collections.deque()
    pool, settings = ThreadPoolExecutor(workers), jax.config.values

    def as_the_caller(item: T) -> Any:
        with contextlib.ExitStack() as stack:
            for name in _SETTINGS:
                stack.enter_context(getattr(jax, name)(settings[f"jax_{name}"]))
            return work(item, cancelled)

    try:
        for item in items:
            pending.append((item, pool.submit(as_the_caller, item)))
            if len(pending) > 4 * workers:
                oldest, future = pending.popleft()
                collect(oldest, future.result())
        for item, future in pending:
            collect(item, future.result())
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def notice(text: str) -> Iterator[None]:
    """Shows a line on a terminal for as long as the block takes."""
    line, stream = f"jaxdrift: {text} ...", sys.stderr
    if shown := stream is not None and stream.isatty():
        print(line, end="\r", file=stream, flush=True)
    try:
        yield
    finally:
        if shown:
            print(" " * len(line), end="\r", file=stream, flush=True)


@contextlib.contextmanager
def progress_bar(label: str, total: float, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a bar on standard error.

    With `show=None` the bar appears on a terminal or in a notebook, after the first second.
    """
    if show is False or not _BAR.acquire(blocking=False):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # Rich draws in a notebook only with ipywidgets.
    hidden = not (show or (find_spec("ipywidgets") if console.is_jupyter else console.is_terminal))
    bar = Progress(console=console, transient=not show, disable=hidden)
    task, appears = bar.add_task(label, total=total), time.monotonic() + (0 if show else 1)

    def tick(amount: float) -> None:
        if time.monotonic() >= appears:
            bar.start()
        bar.advance(task, amount)

    try:
        yield tick
    finally:
        if bar.live.is_started:
            bar.stop()
        _BAR.release()
