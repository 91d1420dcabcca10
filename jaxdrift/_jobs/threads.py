"""Spreads work over the host's cores."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

# JAX's context managers that decide where and how a program runs. Each holds for one thread only.
_SETTINGS = "default_device", "enable_x64", "default_matmul_precision", "debug_nans", "disable_jit"


def in_parallel[T](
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
