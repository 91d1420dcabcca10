"""A compiled program, and how it is saved to disk and loaded."""

import contextlib
import copyreg
import functools
import itertools
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

from . import program_names as names
from . import program_store as store

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


@jax.tree_util.register_static
@dataclass(frozen=True)
class Frame:
    """A pytree without its arrays."""

    structure: Any
    # For each leaf None if it is an array, and else its type and value, since 1 == 1.0 == True.
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, tree: Any) -> tuple["Frame", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        static = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
        arrays = [x for x, known in zip(leaves, static, strict=True) if not known]
        return cls(structure, static), arrays

    def join(self, arrays: Any) -> Any:
        remaining = iter(arrays)
        return self.structure.unflatten([x[1] if x else next(remaining) for x in self.leaves])

    def packed(self) -> bytes | None:
        """The frame as bytes, or None if they would not restore it, as with a user's code. A trace
        then gives the frame.
        """
        with contextlib.suppress(names.Unknown):
            data = names.known_bytes(self.join(itertools.repeat(np.zeros(()))))
            if Frame.unpacked(data) == self:
                return data
        return None

    @classmethod
    def unpacked(cls, data: bytes) -> "Frame":
        return cls.split(pickle.loads(data))[0]


class Executable(NamedTuple):
    compiled: Any  # maps arrays to a list of arrays
    frame: Frame  # of the result

    def __call__(self, arrays: list[Any]) -> Any:
        return self.frame.join(self.compiled(*arrays))

    def shapes(self) -> Any:
        """The result's shapes, with their shardings if they lie on several devices."""

        def shape(x: Any) -> Any:
            spread = x.sharding and len(x.sharding.device_set) > 1
            return x if spread else jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)

        return self.frame.join(map(shape, self.compiled.out_info))

    def save(self, name: str) -> None:
        if store.folder() is None:
            return
        frame = self.frame.packed()
        with contextlib.suppress(Exception):  # not every back end can do this
            used = {
                (x.platform, x.id)
                for each in self.compiled.output_shardings
                for x in each.device_set
            }
            _keep_default_layout()
            entry = serialize_executable.serialize(self.compiled), used, frame
            store.write(name, pickle.dumps(entry))

    @classmethod
    def load(cls, name: str, frame: Frame | None = None) -> "Executable | None":
        if (data := store.read(name)) is None:
            return None
        _load_lapack()
        try:
            serialized, used, saved_frame = pickle.loads(data)
            local = jax.local_devices(backend=min(used)[0])
            devices = [x for x in local if (x.platform, x.id) in used]
            compiled = serialize_executable.deserialize_and_load(
                *serialized, backend=devices[0].client, execution_devices=devices
            )
            return cls(compiled, frame or Frame.unpacked(saved_frame))
        except Exception:  # it is then compiled again, and replaced
            return None


@functools.cache
def _keep_default_layout() -> None:
    """JAX 0.12 pickles this singleton as a copy. A loaded program's results would then have types
    that match those of no other array. So it is pickled by its name.
    """
    if repr(layout := getattr(jax.typeof(0.0), "layout", None)) == "AutoLayout":
        copyreg.pickle(type(layout), lambda _: "AutoLayout")


@functools.cache
def _load_lapack() -> None:
    """JAX loads LAPACK when it lowers a call to it, but a stored program is not lowered again."""
    jax.jit(jnp.linalg.cholesky).trace(np.eye(1)).lower(lowering_platforms=("cpu",))
