"""The loops of the overlaps engine, whose cost does not depend on N."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.bands import Tracked
from .._core.dry_runs import largest_array
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.orders import quadrature_order
from .._core.world import drift_of, is_plain, layout_of
from .._jax.products import Matrix, gram
from .._jax.trees import select
from .._results.carries import Overlaps
from . import random
from .chi import Chi
from .engine import AbstractEngine
from .forms import MatrixForm, ScalarForm
from .overlap_step import PlainKernel, frame_normals, random_frame, turned
from .short_vectors import ShortVectors

# Up to this K (K + M) the step is unrolled into scalars. Beyond it that compiles too slowly.
_UNROLL, _UNROLL_ACCELERATED = 24, 32
_LONG = 32  # A step with a longer array, such as a network's layer, also unrolls too slowly.
_WIDE = 16  # rows of the learner; see `is_wide`
_STORE = 16  # the least number of runs for which a step stores its intermediate results
_DRAW = 128  # the least number of runs times examples for which numbers are drawn at once


class OverlapsEngine(AbstractEngine):
    name = "overlaps"

    # A `Chi` with the kernel's `dofs`.
    chi: Any = None

    def for_any_N(self, model: AbstractModel) -> Self:
        chi = Chi.of(self.kernel(model).dofs(self.N), self.dtype, fixed_length=self.accelerator)
        return type(self)(np.float64(self.N), self.dtype, self.accelerator, chi)

    def kernel(self, model: AbstractModel) -> Any:
        return (PlainKernel if is_plain(model) else ShortVectors).of(model)

    def form(self, model: AbstractModel) -> Any:
        most = _UNROLL_ACCELERATED if self.accelerator else _UNROLL
        is_small = layout_of(model).rows * layout_of(model).tracked <= most
        return (ScalarForm if is_small and self.can_unroll(model) else MatrixForm)()

    def can_unroll(self, model: AbstractModel) -> bool:
        # The adversary works out the error in each step, which may take a quadrature.
        takes_quadrature = drift_of(model).reacts and quadrature_order(model, model.start())
        return not takes_quadrature and largest_array(model) <= _LONG

    def factor(self, model: AbstractModel, start: Tracked) -> Overlaps:
        S = start.Q - gram(start.R)
        # A start may be indefinite by a rounding error, which would upset a Cholesky factor.
        lowest = jnp.linalg.eigvalsh(jax.lax.stop_gradient(S))[:, :1, None]
        lift = jnp.where(lowest < -1e-15 * jnp.max(S, (1, 2), keepdims=True), -lowest, 0)
        return self.rounded(Overlaps(start.R, S + lift * jnp.eye(S.shape[1]), start.extras))

    def realise(self, model: AbstractModel, keys: random.Words, factors: Overlaps) -> Overlaps:
        return factors

    def state(self, carry: Overlaps) -> Tracked:
        R, S, extras = jax.tree.map(lambda x: x.astype(float), carry)
        return Tracked.of(R, S + gram(R), extras)

    def carry_of(self, state: Tracked) -> Any:
        """The inverse of `state`."""
        return Overlaps(state.R, state.Q - gram(state.R), state.extras)

    def turn(self, keys: random.Words, carry: Overlaps, move: Move) -> Overlaps:
        K, M = carry.R.shape[1:]

        def one(key: random.Words, R: Matrix, S: Matrix) -> tuple[Matrix, Matrix]:
            z = random.table(key, 0, 1, frame_normals(K, M), self.dtype)[0]
            sizes = self.rounded((-move.own, jnp.sqrt(move.fresh)))
            return turned(R, S, random_frame(z, K, M, self.chi), *sizes)

        return Overlaps(*jax.vmap(one)(keys, carry.R, carry.S), carry.extras)

    def narrowest(self, model: AbstractModel) -> int:
        return 1 if self.is_wide(model) else 64

    def is_wide(self, model: AbstractModel) -> bool:
        """Whether one run's rows fill a core's vector registers, so that the runs go one by one."""
        return layout_of(model).rows >= _WIDE and not self.accelerator

    def cost(self, model: AbstractModel) -> int:
        return 50 + layout_of(model).tracked ** 3

    def footprint(self, model: AbstractModel) -> int:
        return (
            8 * self.dtype.itemsize * layout_of(model).tracked ** 2 * (1 if is_plain(model) else 3)
        )

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Overlaps, first: Array, last: Array
    ) -> Overlaps:
        if len(keys[0]) > 1 and self.is_wide(model):

            def alone(run: Any) -> Overlaps:
                keys, carry = jax.tree.map(lambda x: x[None], run)
                return jax.tree.map(lambda x: x[0], self.advance(model, keys, carry, first, last))

            return jax.lax.map(alone, (keys, carry))
        form = self.form(model)
        steps = self._in_one_kernel if self.accelerator else self._in_stages
        state = form.split(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry), runs=True)
        state = steps(model, form, keys, state, first, last)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), form.join(state))

    def _in_one_kernel(
        self, model: AbstractModel, form: Any, keys: Any, state: Any, first: Array, last: Array
    ) -> Any:
        """The loop for an accelerator: each random number is drawn where it is used."""
        kernel = self.kernel(model)
        pairs = kernel.pairs
        # Each operation on single numbers within the loop would launch a separate kernel.
        constants_at = self.constants_from(model, first)

        def step(shared: Any, per_run: Any) -> Any:
            (example, constants, chi), (key, state) = shared, per_run
            slots = np.arange(kernel.words, dtype=np.uint32).reshape(-1, *(1,) * key[0].ndim)
            words = random.threefry(key, random.counter(example, slots))
            x, y = random.normals((words[0][:pairs], words[1][:pairs]), self.dtype)
            u = random.uniform(words[0][-1], self.dtype)
            draw = kernel.draw(x, y, self.chi._replace(series=chi)(kernel.lengths(x, y)), u)
            return form.split(kernel.learnt(constants, form.join(state), draw))

        def learn(example: Array, state: Any) -> Any:
            shared = example, constants_at(example), self.chi.series
            return form.over_runs(step, self.store)(shared, (keys, state))

        return self.loop(first, last, learn, state)

    def _in_stages(
        self, model: AbstractModel, form: Any, keys: Any, state: Any, first: Array, last: Array
    ) -> Any:
        """The loop for a CPU, whose kernels have one output: it stores the draws, then steps."""
        kernel, runs = self.kernel(model), len(keys[0])
        constants_at = self.constants_from(model, first)
        block = max(1, _DRAW >> (runs - 1).bit_length())
        numbers_from = self._numbers(kernel, form, keys, block)

        def step(constants: Any, both: Any) -> Any:
            return form.split(kernel.learnt(constants, *form.join(both)))

        def learn_block(index: Array, state: Any) -> Any:
            numbers = numbers_from(index * block)
            # With few runs a kernel's call costs more than its arithmetic.
            advance = form.over_runs(step, self.store if runs >= _STORE else lambda arrays: arrays)

            def learn(example: Array, state: Any) -> Any:
                def row(x: Array) -> Array:
                    at = (example - index * block) * runs
                    return x if block == 1 else jax.lax.dynamic_slice_in_dim(x, at, runs, -1)

                return advance(constants_at(example), (state, jax.tree.map(row, numbers)))

            if block == 1:
                return learn(index, state)
            span = jnp.maximum(index * block, first), jnp.minimum((index + 1) * block, last)
            return self.short_loop(*span, learn, state, block)

        return self.loop(first // block, -(-last // block), learn_block, state)

    def _numbers(self, kernel: Any, form: Any, keys: Any, block: int) -> Callable[[Array], Any]:
        """Gives the stored draws for a `block` of examples from a first one on.

        The numbers are drawn as one flat array, since short rows would not be vectorised.
        """
        pairs, store, size = kernel.pairs, self.store, block * len(keys[0])
        shape = kernel.words, block, len(keys[0])
        slot, offset, _ = (jax.lax.broadcasted_iota(np.uint32, shape, i).ravel() for i in range(3))
        flat_keys = jax.tree.map(lambda key: jnp.broadcast_to(key, shape).ravel(), keys)
        slot, offset, flat_keys = store((slot, offset, flat_keys))

        def draw(_: None, numbers: Any) -> Any:
            return form.split(kernel.draw(*numbers))

        def numbers_from(first: Array) -> Any:
            if first.ndim:  # each run is at an example of its own
                first = jnp.broadcast_to(first, shape).ravel()
            words = random.threefry(flat_keys, random.counter(first, slot, offset), store)
            x, y = random.normals((words[0][: pairs * size], words[1][: pairs * size]), self.dtype)
            x, y = (z.reshape(pairs, size) for z in store((x, y)))
            u = random.uniform(words[0][-size:], self.dtype)
            chi = self.chi(kernel.lengths(x, y))
            return store(form.over_runs(draw, store)(None, (x, y, chi, u)))

        return numbers_from

    def one_example(self, model: AbstractModel, keys: Any, carry: Any, alphas: Array) -> Any:
        """The carry after the first example of each key, which each run meets at its own time."""
        form = self.form(model)
        state = form.split(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry), runs=True)
        numbers = self._numbers(self.kernel(model), form, keys, 1)(jnp.zeros((), int))
        state = self._at_own_times(model, form, (state, numbers), alphas)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), form.join(state))

    def advance_each(
        self, model: AbstractModel, keys: random.Words, carry: Any, first: Array, last: Array
    ) -> Any:
        """`advance`, with a first and a last example for each run."""
        form = self.form(model)
        numbers_from = self._numbers(self.kernel(model), form, keys, 1)

        def learn(offset: Array, state: Any) -> Any:
            examples = first + offset
            both = state, numbers_from(examples)
            stepped = self._at_own_times(model, form, both, self.alpha(examples))
            return select(examples < last, stepped, state)

        state = form.split(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry), runs=True)
        state = self.loop(jnp.zeros((), int), jnp.max(last - first), learn, state)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), form.join(state))

    def _at_own_times(self, model: AbstractModel, form: Any, both: Any, alphas: Array) -> Any:
        """One step at each run's own time. `both` has the state and the draw, in that form."""
        kernel = self.kernel(model)

        def step(constants: Any, both: Any) -> Any:
            return form.split(kernel.learnt(constants, *form.join(both)))

        if model.schedules() or model.timeline.is_gradual:
            constants = jax.vmap(functools.partial(self.constants_at, model), 0, -1)(alphas)
            return form.each_run(step, self.store)(constants, both)
        return form.over_runs(step, self.store)(self.constants_at(model, alphas[0]), both)
