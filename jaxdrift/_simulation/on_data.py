"""The weights engine with real inputs: each example is a random row of the user's table."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.checks import integer, is_known_true, under_transformation
from .._base.host import on_device
from .._base.input_table import Table, TableNote, check_same_columns, columns_of, finite_rows
from .._core.bands import Tracked
from .._core.fields import with_fields
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.moves import apply_coefficients
from .._core.state import State, with_covariance
from .._core.step import Example, inputs_of, loss_of
from .._core.world import Task, World, drift_of, has_spectrum
from .._results.carries import Weights
from .._user_code.trials import generic_model
from . import random
from .engine import Constants
from .vectors import Rows, Space
from .weights import WeightsEngine

_CHUNK = 1024  # rows whose fields are held at once


class TableEngine(WeightsEngine):
    measures_loss = True

    rows: Float[Array, "rows N"] = eqx.field(kw_only=True)
    # Held-out rows, which are scaled as the others were.
    test: Float[Array, "tests N"] | None = eqx.field(default=None, kw_only=True)

    def input(self, constants: Constants, key: random.Words, store: random.Store) -> Array:
        index = jax.lax.rem(key[1], np.uint32(len(self.rows)))  # the example's key is a hash
        return jax.lax.dynamic_index_in_dim(self.rows, index, 0, False)

    def overlaps(self, X: Rows, Y: Rows) -> Array:
        """X Yᵀ. For vectors of middling length on a CPU, a matrix product is faster than a sum."""
        if self._one_by_one or self._has_runs_last or self.accelerator:
            return super().overlaps(X, Y)
        return jnp.matmul(X, Y.T, precision="default")

    def space(self, constants: Constants) -> Space:
        return Space(self.overlaps, self.store, self._covariance)

    def measure(
        self, model: AbstractModel, carry: Weights, state: Tracked, alpha: Array
    ) -> dict[str, Any]:
        now = model.at(alpha)
        world, deviation = World.of(now), jnp.sqrt(inputs_of(now, alpha).variances[0])

        def one(weights: Weights, state: Tracked) -> dict[str, Any]:
            def measure_task(view: State, task: Task) -> dict[str, Any]:
                V = jnp.concatenate(
                    [weights.W[world.layout.predicting], apply_coefficients(task.A, weights.B)]
                )
                view = with_covariance(view, self._covariance(V := self.to_dtype(V)).astype(float))
                learner = now, self.to_dtype(deviation * V), view, alpha
                observables = dict(now.observables(view, alpha))
                if self.test is not None:
                    observables["test_error"] = _mean_loss(*learner, self.test)
                return {
                    "error": _mean_loss(*learner, self.rows),
                    "observables": observables,
                }

            return measure(model, state, alpha, measure_task)

        return jax.vmap(one)(carry, state)

    def _covariance(self, V: Rows) -> Array:
        """The covariance of V's fields over all rows. XLA drops it unless the learner reads it."""
        fields = jnp.inner(V, self.rows, precision="highest")
        return jnp.inner(fields, fields, precision="highest") / len(self.rows)


def _mean_loss(now: AbstractModel, V: Rows, view: State, alpha: Array, table: Rows) -> Array:
    K, count, size = len(view.Q), len(table), min(len(table), _CHUNK)

    def loss(x: Array) -> Array:
        example = Example(x[:K], x[K:], jnp.zeros((), np.int32), jnp.zeros(now.noises))
        return jnp.asarray(loss_of(now, example, view, alpha), float)

    def add(chunk: Array, total: Array) -> Array:
        first = jnp.minimum(chunk * size, count - size)  # the last chunk may overlap another
        rows = jax.lax.dynamic_slice_in_dim(table, first, size)
        losses = jax.vmap(loss, 1)(jnp.inner(V, rows, precision="highest").astype(float))
        return total + jnp.sum(jnp.where(first + np.arange(size) >= chunk * size, losses, 0))

    return jax.lax.fori_loop(0, -(-count // size), add, jnp.zeros(())) / count


def without_spectrum(model: AbstractModel) -> AbstractModel:
    """The model for a table's rows. What is no model is left for the verb's checks to refuse."""
    if not isinstance(model, AbstractModel) or not has_spectrum(model):
        return model
    if isinstance(model.spectrum.variances, tuple):
        raise ValueError(
            "data= takes the place of the spectrum, so its scheduled variances cannot shift these "
            "inputs; use model.replace(spectrum=None), and go on with another table for a shift"
        )
    return with_fields(model, spectrum=None)


def check_for_a_table(model: AbstractModel) -> None:
    with jax.ensure_compile_time_eval():
        priors, means, _ = inputs_of(generic_model(model))
    if len(priors) > 1 or is_known_true(means):
        raise ValueError(
            f"{type(model).__name__} cannot learn from data=: its inputs come from clusters around "
            "the teachers, and a table's rows have none. Use a learner without clusters, like SCM"
        )
    if drift_of(model).reacts:
        raise ValueError(
            f"drift={model.drift!r} cannot be combined with data=: a drift that reacts to the "
            "students knows only the error on white inputs"
        )


def table_engine(
    data: object, N: object, dtype: np.dtype, test: object = None
) -> tuple[TableEngine, TableNote]:
    rows, note, scaled_alike = Table.of(data, dtype)
    if N is not None and integer("N", N, 1) != rows.shape[1]:
        raise ValueError(f"N must be left out, or be the {rows.shape[1]} columns of data, got {N}")
    if not under_transformation(rows):
        rows = jax.device_put(rows, may_alias=True)
    engine = TableEngine(rows.shape[1], dtype, rows=rows)
    if test is None:
        return engine, note
    held_out = finite_rows("test", test)
    check_same_columns("test", held_out, columns_of(test), "data", engine.N, columns_of(data))
    return dataclasses.replace(engine, test=on_device(scaled_alike(held_out).astype(dtype))), note
