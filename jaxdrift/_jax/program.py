"""`jit` for our large programs, which also keeps what it compiles for later processes."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax

from .._base.checks import may_be_traced
from .._base.host import notice, on_cpu
from . import program_names as names
from . import program_store as store
from .executable import Executable, Frame

# Programs in memory. Each takes over 100 memory mappings, and beyond Linux's 65,530 XLA crashes.
_KEPT = 256


class Program:
    """A jitted function. As in `equinox.filter_jit`, arrays are traced and other leaves static.

    Under a JAX transformation it is a plain jitted function, and part of the caller's program.
    `options` gives the compiler's options.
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
        """The result's shapes. This compiles or loads the program, and runs nothing."""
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
        function_id = self._function.__module__, self._function.__qualname__
        is_private = _holds_data(frame.join(arrays))
        name = None if is_private else names.by_source((function_id, frame, kinds, options))
        if name and (found := Executable.load(name)):
            return found
        with notice("compiling, once for each kind of model"):
            result = self._jitted.eval_shape(frame, arrays)[0]

            def whole(*arrays: Any) -> list[Any]:
                return self._jitted(frame, list(arrays))[1]

            whole.__name__ = self._function.__name__
            traced = jax.jit(whole, compiler_options=options).trace(*arrays)
            lowered = traced.lower()
            if is_private:
                with store.withheld_from_jax():
                    return Executable(lowered.compile(), result)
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
    """A small, sequential program. Outside a transformation it runs on the CPU, even with a GPU."""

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
    """The table of programs in memory. JAX traces this anew under other settings, or after
    `jax.clear_caches`, so a table lasts as long as JAX's own programs would.
    """
    return _Table()


def _holds_data(arguments: Any) -> bool:
    """Whether a user's function in the arguments closes over an array, which a program embeds."""

    def is_marked(node: Any) -> bool:
        reading = vars(node).get("_reading", node) if isinstance(node, eqx.Module) else None
        return reading is not None and vars(reading).get("holds_data", False)

    return any(map(is_marked, jax.tree.leaves(arguments, is_leaf=is_marked)))


def _kind(array: Any) -> tuple[Any, ...]:
    placed = getattr(array, "sharding", None) if getattr(array, "committed", True) else None
    return array.shape, array.dtype, getattr(array, "weak_type", False), placed


def _is_debugging() -> bool:
    config: Any = jax.config
    return config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
