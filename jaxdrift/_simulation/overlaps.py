"""The overlaps engine, whose cost does not depend on N: its loops over examples, for any kernel."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, Self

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
from .engine import FILLS_REGISTERS, AbstractEngine, Constants
from .forms import Form, MatrixForm, ScalarForm
from .overlap_step import PlainKernel, frame_normals, random_frame, turn_teachers
from .random import Chi, Words
from .short_vectors import ShortVectors

# Up to this K (K + M) the step is unrolled into scalars. Beyond it that compiles too slowly.
_UNROLL, _UNROLL_ACCELERATED = 24, 32
_LONG = 32  # A step with a longer array, such as a network's layer, also unrolls too slowly.
_STORE = 16  # the least number of runs for which a step stores its intermediate results
# Numbers are drawn for this many runs times examples at once, so that they fill vector registers,
# but from no more counters than a core's cache has room for.
_DRAW, _DRAW_WORDS = 128, 2**13
_DRAW_NANOSECONDS = 50  # roughly what an example's random numbers cost
_WORTH_A_CORE = 2**15  # nanoseconds for one example of all runs, beside which overheads are small
_INDEFINITE = 1e-15  # a negative eigenvalue within this share of the overlaps is `eigvalsh`'s own


class Kernel[Carry, Draw](Protocol):
    """One example's step on a carry, and its use of the random numbers. Any last axis is the runs.

    Each counter gives two of the normals z, and the last one a uniform number u.
    """

    @property
    def pairs(self) -> int:
        """The pairs of normals for one example."""
        ...

    @property
    def words(self) -> int:
        """The counters for one example."""
        ...

    def lengths(self, z: Array) -> Array:
        """The normals that become χ variates."""
        ...

    def draw(self, z: Array, chi: Array, u: Array) -> Draw:
        """All that can be worked out from the random numbers alone."""
        ...

    def learn(self, constants: Constants, state: Carry, draw: Draw) -> Carry: ...


class AbstractOverlapsEngine[Carry, Factors](AbstractEngine[Carry, Factors]):
    """Takes each example's exact step with a `Kernel`."""

    name = "overlaps"

    # The `Chi` for the kernel's `lengths`, which `for_any_N` sets.
    chi: Any = None

    @abc.abstractmethod
    def kernel(self, model: AbstractModel) -> Kernel[Carry, Any]: ...

    @abc.abstractmethod
    def carry_of(self, state: Tracked) -> Carry:
        """The inverse of `state`."""

    def form(self, model: AbstractModel) -> Form:
        most = _UNROLL_ACCELERATED if self.accelerator else _UNROLL
        is_small = layout_of(model).rows * layout_of(model).tracked <= most
        return (ScalarForm if is_small and self.can_unroll(model) else MatrixForm)()

    def can_unroll(self, model: AbstractModel) -> bool:
        # The adversary works out the error in each step, which may take a quadrature.
        takes_quadrature = drift_of(model).reacts and quadrature_order(model, model.start())
        return not takes_quadrature and largest_array(model) <= _LONG

    def narrowest(self, model: AbstractModel) -> int:
        # Large matrices fill the vector registers themselves.
        return max(1, min(FILLS_REGISTERS, _WORTH_A_CORE // self.cost(model)))

    def cost(self, model: AbstractModel) -> int:
        return _DRAW_NANOSECONDS + layout_of(model).tracked ** 3

    def advance(
        self, model: AbstractModel, keys: Words, carry: Carry, first: Array, last: Array
    ) -> Carry:
        form = self.form(model)
        loop = self._in_one_kernel if self.accelerator else self._in_stages
        return _leave_form(form, loop(model, form, keys, _enter_form(form, carry), first, last))

    def _in_one_kernel(
        self, model: AbstractModel, form: Form, keys: Words, state: Carry, first: Array, last: Array
    ) -> Carry:
        """The loop for an accelerator: each random number is drawn where it is used."""
        kernel = self.kernel(model)
        pairs = kernel.pairs
        # Each operation on single numbers within the loop would launch a separate kernel.
        constants_at = self.constants_from(model, first)

        def step(shared: tuple[Array, Constants, Array], per_run: tuple[Words, Carry]) -> Carry:
            (example, constants, series), (key, state) = shared, per_run
            slots = np.arange(kernel.words, dtype=np.uint32).reshape(-1, *(1,) * key[0].ndim)
            words = random.threefry(key, random.counter(example, slots))
            z = random.normals((words[0][:pairs], words[1][:pairs]), self.dtype)
            u = random.uniform(words[0][-1], self.dtype)
            draw = kernel.draw(z, self.chi._replace(series=series)(kernel.lengths(z)), u)
            return form.split(kernel.learn(constants, form.join(state), draw))

        def learn(example: Array, state: Carry) -> Carry:
            shared = example, constants_at(example), self.chi.series
            return form.over_runs(step, self.store)(shared, (keys, state))

        return self.loop(first, last, learn, state)

    def _in_stages(
        self, model: AbstractModel, form: Form, keys: Words, state: Carry, first: Array, last: Array
    ) -> Carry:
        """The loop for a CPU, whose kernels have one output: it stores the draws, then steps."""
        kernel, runs = self.kernel(model), len(keys[0])
        constants_at = self.constants_from(model, first)
        at_once = min(_DRAW, _DRAW_WORDS >> (kernel.words - 1).bit_length())
        block = max(1, at_once >> (runs - 1).bit_length())
        draws_from, step = self._draws(kernel, form, keys, block), _step_in_form(kernel, form)

        def learn_block(index: Array, state: Carry) -> Carry:
            draws = draws_from(index * block)
            # With few runs a kernel's call costs more than its arithmetic.
            advance = form.over_runs(step, self.store if runs >= _STORE else lambda arrays: arrays)

            def learn(example: Array, state: Carry) -> Carry:
                def row(x: Array) -> Array:
                    at = (example - index * block) * runs
                    return x if block == 1 else jax.lax.dynamic_slice_in_dim(x, at, runs, -1)

                return advance(constants_at(example), (state, jax.tree.map(row, draws)))

            if block == 1:
                return learn(index, state)
            span = jnp.maximum(index * block, first), jnp.minimum((index + 1) * block, last)
            return self.short_loop(*span, learn, state, block)

        return self.loop(first // block, -(-last // block), learn_block, state)

    def _draws[Draw](
        self, kernel: Kernel[Carry, Draw], form: Form, keys: Words, block: int
    ) -> Callable[[Array], Draw]:
        """Gives the stored draws for a `block` of examples from a first one on.

        The numbers are drawn as one flat array, since short rows would not be vectorised.
        """
        pairs, store, size = kernel.pairs, self.store, block * len(keys[0])
        shape = kernel.words, block, len(keys[0])
        slot, offset, _ = (jax.lax.broadcasted_iota(np.uint32, shape, i).ravel() for i in range(3))
        flat_keys = jax.tree.map(lambda key: jnp.broadcast_to(key, shape).ravel(), keys)
        slot, offset, flat_keys = store((slot, offset, flat_keys))

        def draw(_: None, numbers: tuple[Array, Array, Array]) -> Draw:
            return form.split(kernel.draw(*numbers))

        def draws_from(first: Array) -> Draw:
            if first.ndim:  # each run is at an example of its own
                first = jnp.broadcast_to(first, shape).ravel()
            words = random.threefry(flat_keys, random.counter(first, slot, offset), store)
            for_normals = words[0][: pairs * size], words[1][: pairs * size]
            z = random.normals(for_normals, self.dtype, store).reshape(2 * pairs, size)
            u = random.uniform(words[0][-size:], self.dtype)
            chi = self.chi(kernel.lengths(z))
            return store(form.over_runs(draw, store)(None, (z, chi, u)))

        return draws_from

    def one_example(self, model: AbstractModel, keys: Words, carry: Carry, alphas: Array) -> Carry:
        """The carry after the first example of each key, which each run meets at its own time."""
        form = self.form(model)
        state = _enter_form(form, carry)
        draw = self._draws(self.kernel(model), form, keys, 1)(jnp.zeros((), int))
        return _leave_form(form, self._step_at_own_times(model, form, state, draw, alphas))

    def advance_each(
        self, model: AbstractModel, keys: Words, carry: Carry, first: Array, last: Array
    ) -> Carry:
        """`advance`, with a first and a last example for each run."""
        form = self.form(model)
        draws_from = self._draws(self.kernel(model), form, keys, 1)

        def learn(offset: Array, state: Carry) -> Carry:
            examples = first + offset
            draw = draws_from(examples)
            new = self._step_at_own_times(model, form, state, draw, self.alpha(examples))
            return select(examples < last, new, state)

        state = _enter_form(form, carry)
        return _leave_form(form, self.loop(jnp.zeros((), int), jnp.max(last - first), learn, state))

    def _step_at_own_times(
        self, model: AbstractModel, form: Form, state: Carry, draw: object, alphas: Array
    ) -> Carry:
        """One step at each run's own time. The state and the kernel's draw are in that form."""
        step = _step_in_form(self.kernel(model), form)
        if model.schedules() or model.timeline.is_gradual:
            constants = jax.vmap(functools.partial(self.constants_at, model), 0, -1)(alphas)
            return form.each_run(step, self.store)(constants, (state, draw))
        return form.over_runs(step, self.store)(self.constants_at(model, alphas[0]), (state, draw))


def _enter_form[Carry](form: Form, carry: Carry) -> Carry:
    """The carry as a loop holds it: with the runs last, and in that form."""
    return form.split(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry), runs=True)


def _leave_form[Carry](form: Form, state: Carry) -> Carry:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), form.join(state))


def _step_in_form[Carry, Draw](
    kernel: Kernel[Carry, Draw], form: Form
) -> Callable[[Constants, tuple[Carry, Draw]], Carry]:
    def step(constants: Constants, state_and_draw: tuple[Carry, Draw]) -> Carry:
        return form.split(kernel.learn(constants, *form.join(state_and_draw)))

    return step


def _kernel_class(model: AbstractModel) -> type[PlainKernel] | type[ShortVectors]:
    """The one place where the runs tell the plain world from any other."""
    return PlainKernel if is_plain(model) else ShortVectors


class OverlapsEngine(AbstractOverlapsEngine[Overlaps, Overlaps]):
    """The overlaps engine for white inputs."""

    def for_any_N(self, model: AbstractModel) -> Self:
        chi = Chi.of(self.kernel(model).dofs(self.N), self.dtype, fixed_length=self.accelerator)
        return dataclasses.replace(self, N=np.float64(self.N), chi=chi)

    def kernel(self, model: AbstractModel) -> PlainKernel | ShortVectors:
        return _kernel_class(model).of(model)

    def footprint(self, model: AbstractModel) -> int:
        return _kernel_class(model).matrices * self.dtype.itemsize * layout_of(model).tracked ** 2

    def factor(self, model: AbstractModel, start: Tracked) -> Overlaps:
        S = start.Q - gram(start.R)
        # A start may be indefinite by a rounding error, which would upset a Cholesky factor.
        lowest = jnp.linalg.eigvalsh(jax.lax.stop_gradient(S))[:, :1, None]
        lift = jnp.where(lowest < -_INDEFINITE * jnp.max(S, (1, 2), keepdims=True), -lowest, 0)
        return self.to_dtype(Overlaps(start.R, S + lift * jnp.eye(S.shape[1]), start.extras))

    def realise(self, model: AbstractModel, keys: Words, factors: Overlaps) -> Overlaps:
        return factors

    def state(self, carry: Overlaps) -> Tracked:
        R, S, extras = jax.tree.map(lambda x: x.astype(float), carry)
        return Tracked.of(R, S + gram(R), extras)

    def carry_of(self, state: Tracked) -> Overlaps:
        return Overlaps(state.R, state.Q - gram(state.R), state.extras)

    def turn(self, keys: Words, carry: Overlaps, move: Move) -> Overlaps:
        K, M = carry.R.shape[1:]

        def one(key: Words, R: Matrix, S: Matrix) -> tuple[Matrix, Matrix]:
            z = random.table(key, 0, 1, frame_normals(K, M), self.dtype)[0]
            sizes = self.to_dtype((-move.own, jnp.sqrt(move.fresh)))
            return turn_teachers(R, S, random_frame(z, K, M, self.chi), *sizes)

        return Overlaps(*jax.vmap(one)(keys, carry.R, carry.S), carry.extras)
