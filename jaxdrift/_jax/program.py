"""`jit` for our large programs, which also keeps what it compiles for later processes.

XLA compiles without Python's lock, and for part of that time on one core only. So a verb with
several programs has them compiled side by side: see `Program.prepare`.
"""

import collections
import contextlib
import functools
import itertools
import pickle
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.stages import Compiled, CompilerOptions, Lowered

from .._base.checks import may_be_traced
from .._base.garbage import pause_collection
from .._base.host import check_memory, notice, on_cpu
from . import program_store as store

# Programs in memory. Each takes over 100 memory mappings, and beyond Linux's 65,530 XLA crashes.
_KEPT = 256

_ALWAYS_FITS = 2**26  # bytes, for which a program need not ask the system about its memory
_SMALLER = (
    "use fewer students (K), teachers (M), labels, tasks or bands, or a lower order, or ask for "
    "fewer times, starts or runs"
)
_COMPILING = "compiling, once for each kind of model"

# Is called with the shapes of a program's result while XLA compiles that program.
type Meanwhile = Callable[[Any], object] | None
# A leaf that a program traces.
ArrayLeaf = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct


@jax.tree_util.register_static
@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    structure: Any  # a `PyTreeDef`, which JAX does not export as a type
    # For each leaf None if it is an array, and else its type and value, since 1 == 1.0 == True.
    leaves: tuple[tuple[type, Hashable] | None, ...]

    @classmethod
    def split(cls, tree: object) -> tuple["Skeleton", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        static = tuple(None if isinstance(x, ArrayLeaf) else (type(x), x) for x in leaves)
        arrays = [x for x, known in zip(leaves, static, strict=True) if not known]
        return cls(structure, static), arrays

    def join(self, arrays: Iterable[ArrayLeaf]) -> Any:
        remaining = iter(arrays)
        return self.structure.unflatten([x[1] if x else next(remaining) for x in self.leaves])

    def to_bytes(self) -> bytes | None:
        """The skeleton as bytes, or None if they would not restore it, as with a user's code. A
        trace then gives the skeleton.
        """
        with contextlib.suppress(store.UnknownCode):
            data = store.known_bytes(self.join(itertools.repeat(np.zeros(()))))
            if Skeleton.from_bytes(data) == self:
                return data
        return None

    @classmethod
    def from_bytes(cls, data: bytes) -> "Skeleton":
        return cls.split(pickle.loads(data))[0]


class Executable(NamedTuple):
    """A program that has been compiled for one kind of arguments."""

    compiled: Compiled  # maps arrays to a list of arrays
    result: Skeleton

    def __call__(self, arrays: list[ArrayLeaf]) -> Any:
        return self.result.join(self.compiled(*arrays))

    def check_fits(self) -> None:
        """Raises if the device has no room for the program's buffers, as XLA has counted them."""
        if (sizes := self.compiled.memory_analysis()) is None:
            return
        if (needed := sizes.temp_size_in_bytes + sizes.output_size_in_bytes) > _ALWAYS_FITS:
            check_memory("the compiled program of this call", needed, _SMALLER)

    def shapes(self) -> Any:
        """The result's shapes, with their shardings if they lie on several devices."""

        def shape(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            spread = x.sharding and len(x.sharding.device_set) > 1
            return x if spread else _without_sharding(x)

        return self.result.join(map(shape, self.compiled.out_info))

    def save(self, name: str) -> None:
        if store.folder() is not None:
            store.save(name, self.compiled, self.result.to_bytes())

    @classmethod
    def load(cls, name: str, result: Skeleton | None = None) -> "Executable | None":
        """The stored program of that name, if there is one and its result's skeleton is known."""
        if (found := store.load(name)) is None:
            return None
        compiled, saved = found
        if result is None and saved is not None:
            with contextlib.suppress(Exception):  # it is then compiled again, and replaced
                result = Skeleton.from_bytes(saved)
        return None if result is None else cls(compiled, result)


class Compilation:
    """A program on its way to an `Executable`. Any thread may finish it, and the others wait."""

    def __init__(self, work: Callable[[], Executable], shapes: object) -> None:
        self.shapes = shapes  # of the result
        self._work, self._lock = work, threading.Lock()
        self._executable: Executable | None = None

    def finish(self) -> Executable:
        with self._lock:
            if self._executable is None:
                self._executable = self._work()
            return self._executable

    def finish_in_background(self) -> None:
        def attempt() -> None:
            with contextlib.suppress(Exception):  # whoever needs the program meets the error again
                self.finish()

        # No daemon, since XLA would not survive Python's exit.
        threading.Thread(target=attempt, name="jaxdrift-compile", daemon=False).start()


@dataclass
class _Entry:
    """A program in the table of those in memory."""

    program: Executable | Compilation

    def executable(self, meanwhile: Meanwhile) -> Executable:
        if isinstance(program := self.program, Compilation):
            if meanwhile:
                program.finish_in_background()
                meanwhile(program.shapes)
            with notice(_COMPILING):
                program = program.finish()
            program.check_fits()
            self.program = program
        return program


class Program:
    """A jitted function. As in `equinox.filter_jit`, arrays are traced and other leaves static.

    Under a JAX transformation it is a plain jitted function, and part of the caller's program.
    `options` gives the compiler's options.
    """

    def __init__(
        self, function: Callable[..., object], options: Callable[[], CompilerOptions] = dict
    ) -> None:
        self._function, self._options, self._lock = function, options, threading.Lock()

        def flat(skeleton: Skeleton, arrays: list[ArrayLeaf]) -> tuple[Skeleton, list[Any]]:
            return Skeleton.split(function(*skeleton.join(arrays)))

        flat.__name__ = function.__name__
        self._jitted = jax.jit(flat, static_argnums=0)
        functools.update_wrapper(self, function)

    def __call__(self, *args: object, meanwhile: Meanwhile = None) -> Any:
        """The function's result. If the program must be compiled first, `meanwhile` is called with
        the result's shapes while XLA is at work, and can `prepare` the programs that come next.
        """
        skeleton, arrays = Skeleton.split(args)
        if not runs_on_its_own(arrays):
            skeleton, arrays = self._jitted(skeleton, arrays)
            return skeleton.join(arrays)
        with self._on_its_device():
            return self._entry(skeleton, arrays).executable(meanwhile)(arrays)

    def bind(self, *args: object) -> Callable[[ArrayLeaf], Any]:
        """The program as a function of its last argument, which is one array.

        A loop in Python calls that several times faster, as the other arguments are read only once.
        """
        skeleton, arrays = Skeleton.split(args)
        if not runs_on_its_own(arrays):
            return functools.partial(self, *args[:-1])
        with self._on_its_device():
            executable, fixed = self._entry(skeleton, arrays).executable(None), arrays[:-1]
        return lambda last: executable([*fixed, last])

    def prepare(self, *args: object) -> None:
        """Loads the program, or traces it and lets XLA compile it on another thread.

        An array among the arguments may be given by its `ShapeDtypeStruct`. A later call with
        arguments of this kind waits for that compilation. Under a transformation this does nothing.
        """
        skeleton, arrays = Skeleton.split(args)
        if not runs_on_its_own(arrays):
            return
        with self._on_its_device():
            if isinstance(compilation := self._entry(skeleton, arrays).program, Compilation):
                compilation.finish_in_background()

    def shapes(self, *args: object, meanwhile: Meanwhile = None) -> Any:
        """The result's shapes. This compiles or loads the program, and runs nothing."""
        with self._on_its_device():
            return self._entry(*Skeleton.split(args)).executable(meanwhile).shapes()

    def _on_its_device(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _entry(self, skeleton: Skeleton, arrays: list[ArrayLeaf]) -> _Entry:
        table, key = _table.eval_shape().programs, (self, skeleton, tuple(map(_kind, arrays)))
        if (found := table.get(key)) is None:
            with self._lock:  # threads that need the same program wait for the first
                found = table.get(key) or _Entry(self._load_or_lower(skeleton, arrays))
                if isinstance(found.program, Executable):
                    found.program.check_fits()
                table[key] = found
                for oldest in list(table)[:-_KEPT]:
                    table.pop(oldest, None)
        return found

    def _load_or_lower(
        self, skeleton: Skeleton, arrays: list[ArrayLeaf]
    ) -> Executable | Compilation:
        options, kinds = self._options(), [repr(_kind(x)) for x in arrays]
        function_id = self._function.__module__, self._function.__qualname__
        is_private = _holds_data(skeleton.join(arrays))
        name = None if is_private else store.name_by_source((function_id, skeleton, kinds, options))
        if name and (found := Executable.load(name)):
            return found
        with notice(_COMPILING), pause_collection():
            result, shapes = self._jitted.eval_shape(skeleton, arrays)

            def whole(*arrays: ArrayLeaf) -> list[Any]:
                return self._jitted(skeleton, list(arrays))[1]

            whole.__name__ = self._function.__name__
            traced = jax.jit(whole, compiler_options=options).trace(*arrays)
            lowered = traced.lower()
        shapes = result.join(map(_without_sharding, shapes))
        if is_private:
            return Compilation(lambda: _compile_in_private(lowered, result), shapes)
        text = lowered.as_text()
        name = name or store.name_by_trace(traced, text, (kinds, options))
        if found := Executable.load(name, result):
            return found
        # A callback is known by its address in this process.
        stored_as = None if "_callback" in text else name
        return Compilation(lambda: _compile(lowered, result, stored_as), shapes)


class HostProgram(Program):
    """A small, sequential program. Outside a transformation it runs on the CPU, even with a GPU."""

    def _on_its_device(self) -> contextlib.AbstractContextManager[object]:
        return on_cpu()


def runs_on_its_own(*arguments: object) -> bool:
    """Whether a program with these arguments is compiled apart, and not traced or interpreted."""
    return not (may_be_traced(arguments) or _is_debugging())


def _compile(lowered: Lowered, result: Skeleton, name: str | None) -> Executable:
    """Compiles a program, and stores it if it has a name."""
    fetched = _fetched_by_jax().get(threading.get_ident())
    executable = Executable(lowered.compile(), result)
    # XLA leaves out the machine code when it saves a program that it has itself loaded.
    if name and _fetched_by_jax().get(threading.get_ident()) == fetched:
        executable.save(name)
    return executable


def _compile_in_private(lowered: Lowered, result: Skeleton) -> Executable:
    with store.withheld_from_jax():
        return Executable(lowered.compile(), result)


def _without_sharding(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)


@functools.cache
def _fetched_by_jax() -> dict[int, int]:
    """For each thread, how many programs JAX has taken from its own persistent cache."""
    counts = collections.Counter()

    def listen(event: str, **_: object) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            counts[threading.get_ident()] += 1

    jax.monitoring.register_event_listener(listen)
    return counts


@jax.tree_util.register_static
@dataclass(eq=False)
class _Table:
    programs: dict[Hashable, _Entry] = field(default_factory=dict)


@jax.jit
def _table() -> _Table:
    """The table of programs in memory. JAX traces this anew under other settings, or after
    `jax.clear_caches`, so a table lasts as long as JAX's own programs would.
    """
    return _Table()


def _holds_data(arguments: object) -> bool:
    """Whether a user's function in the arguments closes over an array, which a program embeds."""

    def is_marked(node: object) -> bool:
        reading = vars(node).get("_reading", node) if isinstance(node, eqx.Module) else None
        return reading is not None and vars(reading).get("holds_data", False)

    return any(map(is_marked, jax.tree.leaves(arguments, is_leaf=is_marked)))


def _kind(array: ArrayLeaf) -> tuple[Hashable, ...]:
    """All of an argument that a compiled program depends on."""
    placed = getattr(array, "sharding", None) if getattr(array, "committed", True) else None
    return array.shape, array.dtype, getattr(array, "weak_type", False), placed


def _is_debugging() -> bool:
    config: Any = jax.config
    return config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
