"""`jit` for our large programs, which also keeps what it compiles for later processes."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from .._checks import may_be_traced
from .._host import notice, on_cpu
from . import names
from .executable import Executable, Frame

_KEPT = 512  # programs in memory


class Program:
    """As under `equinox.filter_jit`, arrays are traced and every other leaf is static.

    Under a JAX transformation it is a plain jitted function, and part of the caller's program.
    `options` gives those of the compiler.
    """

    def __init__(self, function: Callable[..., Any], options: Callable[[], Any] = dict) -> None:
        self._function, self._options, self._lock = function, options, threading.Lock()

        def flat(frame: Frame, arrays: list[Any]) -> tuple[Frame, list[Any]]:
            return Frame.split(function(*frame.join(arrays)))

        flat.__name__ = function.__name__
        self._jitted = jax.jit(flat, static_argnums=0)
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any) -> Any:
        frame, arrays = Frame.split(args)
        if may_be_traced(arrays) or _is_debugging():
            frame, arrays = self._jitted(frame, arrays)
            return frame.join(arrays)
        with self._placed():
            return self._executable(frame, arrays)(arrays)

    def shapes(self, *args: Any) -> Any:
        """Those of the result. This gets the program ready, and runs nothing."""
        with self._placed():
            return self._executable(*Frame.split(args)).shapes()

    def _placed(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _executable(self, frame: Frame, arrays: list[Any]) -> Executable:
        table, key = _table.eval_shape().programs, (self, frame, tuple(map(_kind, arrays)))
        if (found := table.get(key)) is None:
            with self._lock:  # threads that need the same program wait for the first
                found = table[key] = table.get(key) or self._made(frame, arrays)
                for oldest in list(table)[:-_KEPT]:
                    table.pop(oldest, None)
        return found

    def _made(self, frame: Frame, arrays: list[Any]) -> Executable:
        options, kinds = self._options(), [repr(_kind(x)) for x in arrays]
        own = self._function.__module__, self._function.__qualname__
        name = names.by_source((own, frame, kinds, options))
        if name and (found := Executable.load(name)):
            return found
        with notice("compiling, once for each kind of model"):
            result = self._jitted.eval_shape(frame, arrays)[0]

            def whole(*arrays: Any) -> list[Any]:
                return self._jitted(frame, list(arrays))[1]

            whole.__name__ = self._function.__name__
            traced = jax.jit(whole, compiler_options=options).trace(*arrays)
            lowered = traced.lower()
            text = lowered.as_text()
            name = name or names.by_trace(traced, text, (kinds, options))
            if found := Executable.load(name, result):
                return found
            fetched = _fetched_by_jax().get(threading.get_ident())
            found = Executable(lowered.compile(), result)
        # A callback is known by its address in this process. And XLA leaves out the machine code
        # when it saves a program that it has itself loaded.
        if "_callback" not in text and _fetched_by_jax().get(threading.get_ident()) == fetched:
            found.save(name)
        return found


class HostProgram(Program):
    """One that is small and sequential. A plain call runs on the CPU even beside a GPU."""

    def _placed(self) -> contextlib.AbstractContextManager[Any]:
        return on_cpu()


@functools.cache
def _fetched_by_jax() -> dict[int, int]:
    """For each thread, how many programs JAX has taken from its own persistent cache."""
    counts = collections.Counter()

    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            counts[threading.get_ident()] += 1

    jax.monitoring.register_event_listener(listen)
    return counts


@jax.tree_util.register_static
@dataclass(eq=False)
class _Table:
    programs: dict[Any, Executable] = field(default_factory=dict)


@jax.jit
def _table() -> _Table:
    """JAX traces this again whenever it would any function: under other settings, or after
    `jax.clear_caches`. So a table lasts as long as JAX's own programs would.
    """
    return _Table()


def _kind(array: Any) -> tuple[Any, ...]:
    placed = getattr(array, "sharding", None) if getattr(array, "committed", True) else None
    return array.shape, array.dtype, getattr(array, "weak_type", False), placed


def _is_debugging() -> bool:
    config: Any = jax.config
    return config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
