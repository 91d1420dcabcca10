"""Two layouts for small arrays over many runs. A step is written once and runs in either."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.runs_last import map_over_runs
from .._jax.unroll import Store, unroll_arrays


class MatrixForm:
    """Whole arrays whose last axis is the runs. It compiles quickly at any size."""

    def split[Tree](self, tree: Tree, runs: bool = False) -> Tree:
        return tree

    def join[Tree](self, tree: Tree) -> Tree:
        return tree

    def over_runs[**P, Result](
        self, function: Callable[P, Result], store: Store
    ) -> Callable[P, Result]:
        return function

    def each_run[**P, Result](
        self, function: Callable[P, Result], store: Store
    ) -> Callable[P, Result]:
        return map_over_runs(function)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Rows:
    entries: list[jax.Array]
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})


class ScalarForm:
    """A separate vector over the runs for each entry of an array. This is several times as fast."""

    def split[Tree](self, tree: Tree, runs: bool = False) -> Tree:
        """Splits arrays into entries. With `runs`, their last axis is the runs and stays whole."""

        def rows(x: jax.Array) -> _Rows:
            shape = x.shape[: x.ndim - runs]
            return _Rows([x[index] for index in np.ndindex(shape)], shape, x.dtype)

        return jax.tree.map(rows, tree)

    def join[Tree](self, tree: Tree) -> Tree:
        def whole(rows: _Rows) -> jax.Array | np.ndarray:
            if not rows.entries:
                return np.zeros(rows.shape, rows.dtype)
            return jnp.stack(rows.entries).reshape(rows.shape + rows.entries[0].shape)

        return jax.tree.map(whole, tree, is_leaf=lambda x: isinstance(x, _Rows))

    def over_runs[**P, Result](
        self, function: Callable[P, Result], store: Store
    ) -> Callable[P, Result]:
        """Maps function(shared, per_run) over the runs, which are the last axis of `per_run`."""
        return jax.vmap(unroll_arrays(function, store), (None, -1), -1)

    def each_run[**P, Result](
        self, function: Callable[P, Result], store: Store
    ) -> Callable[P, Result]:
        """Maps a function over the last axis of all its arguments."""
        return jax.vmap(unroll_arrays(function, store), -1, -1)


type Form = MatrixForm | ScalarForm
