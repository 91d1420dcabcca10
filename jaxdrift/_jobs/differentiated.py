"""Derivatives of runs outside a `jit`: in tiles, on all cores, with our own compiler options.

Within a caller's program XLA would run the tiles one after another, in narrower vector registers.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import zero_from_primal
from jaxtyping import Array

from .._base.checks import is_staging, is_traced
from .._base.host import compiler_options
from .._jax.derivatives import which_vary
from .._jax.linear import linearly
from .._jax.program import Program, Skeleton
from .._simulation.one_loop import TracedRuns, in_one_loop
from .._user_code.reading import last_reading
from . import devices
from .collectors import collect_traced
from .job import Job, Outcome
from .tiles import tile_size

# The arrays among one tile's arguments. None stands for one that is in another such list.
type _Arrays = list[Array | None]
# Those arrays in two lists: the ones that vary, and the others.
type _Parts = tuple[_Arrays, _Arrays]
type _Pullback = Callable[[TracedRuns], tuple[_Arrays]]


def run_traced(job: Job) -> Outcome:
    """Runs a call under a JAX transformation."""
    whole = job.engine, job.model, job.origin, np.arange(job.runs), job.alphas
    values = jax.lax.stop_gradient([x for x in jax.tree.leaves(whole) if is_traced(x)])
    # Threads need concrete values, which only a derivative outside `jit` and `vmap` leaves.
    if is_staging() or is_traced(values) or last_reading(job.model).reads_traced:
        runs = in_one_loop(*whole)
    else:
        runs = _in_tiles(job)
    records, summary = collect_traced(job, runs.records)
    is_too_slow = jnp.logical_not(job.engine.keeps_up(runs.carry).holds)
    return Outcome(runs.marks, runs.carry, records, summary, ~runs.is_valid, is_too_slow)


def _in_tiles(job: Job) -> TracedRuns:
    count = -(-job.runs // tile_size(job))
    # The last tile is filled up with copies of the last run.
    positions = np.arange(count * -(-job.runs // count)).clip(max=job.runs - 1).reshape(count, -1)
    tiles = [(job.engine, job.model, job.origin.select(x), x, job.alphas) for x in positions]
    each = _in_threads(tiles, short_sums=not job.engine.holds_vectors)
    by_run = [(runs.is_valid, runs.carry, runs.records) for runs in each]
    whole = jax.tree.map(lambda *x: jnp.concatenate(x)[: job.runs], *by_run)
    return TracedRuns(each[0].marks, *whole)


def _in_threads(tiles: Sequence[tuple[object, ...]], short_sums: bool) -> list[TracedRuns]:
    """`in_one_loop` for the arguments of each tile, with derivatives in both modes."""
    skeleton = Skeleton.split(tiles[0])[0]
    for_tiles = functools.partial(_map_tiles, skeleton=skeleton, short_sums=short_sums)

    def derivative(
        primals: tuple[list[list[Array]]], tangents: tuple[list[list[Array]]]
    ) -> tuple[list[TracedRuns], list[TracedRuns]]:
        moving = which_vary(tangents[0][0])
        parts = [eqx.partition(x, moving) for x in primals[0]]
        changes = [eqx.filter(x, moving) for x in tangents[0]]
        outputs, pullbacks = for_tiles(_forward, parts)
        reals = eqx.filter(outputs, eqx.is_inexact_array)
        # `linearly` takes flat lists of arrays.
        residuals = parts, pullbacks

        def apply(known: list[Array], flat: list[Array]) -> list[Array]:
            slopes = for_tiles(_push, _like(residuals, known)[0], _like(changes, flat))
            return jax.tree.leaves(slopes)

        def transpose(known: list[Array], flat: list[Array]) -> list[Array]:
            slopes = for_tiles(_pull, _like(residuals, known)[1], _like(reals, flat))
            return jax.tree.leaves(slopes)

        lists = map(jax.tree.leaves, (residuals, changes, outputs, reals))
        values, slopes = linearly(apply, transpose, *lists)
        zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), outputs)
        return _like(outputs, values), eqx.combine(_like(reals, slopes), zeros)

    whole = jax.custom_jvp(lambda tiles: [in_one_loop(*skeleton.join(arrays)) for arrays in tiles])
    whole.defjvp(derivative, symbolic_zeros=True)
    return whole([Skeleton.split(x)[1] for x in tiles])


def _like[Tree](tree: Tree, leaves: Iterable[Array]) -> Tree:
    return jax.tree.structure(tree).unflatten(leaves)


def _map_tiles(
    function: Callable[..., object],
    *arguments: Sequence[object],
    skeleton: Skeleton,
    short_sums: bool,
) -> list[list[Any]]:
    """Maps a function over the tiles, and gives a list for each of its results."""
    program, tiles, results = _program(function, short_sums), zip(*arguments, strict=True), []
    if is_traced(arguments):  # as for a Jacobian or a second derivative
        results = [program(skeleton, *tile) for tile in tiles]
    else:
        devices.in_parallel(
            lambda tile, _: jax.block_until_ready(program(skeleton, *tile)),
            tiles,
            devices.threads(),
            lambda _, result: results.append(result),
        )
    return list(map(list, zip(*results, strict=True)))


@functools.cache
def _program(function: Callable[..., object], short_sums: bool) -> Program:
    return Program(function, functools.partial(compiler_options, short_sums))


def _run(skeleton: Skeleton, fixed: _Arrays, moving: _Arrays) -> tuple[TracedRuns, TracedRuns]:
    """The real outputs and all outputs, as functions of the moving arrays."""
    arrays = [x for x in eqx.combine(moving, fixed) if x is not None]
    outputs = in_one_loop(*skeleton.join(arrays))
    return eqx.filter(outputs, eqx.is_inexact_array), outputs


def _forward(skeleton: Skeleton, parts: _Parts) -> tuple[TracedRuns, _Pullback]:
    moving, fixed = parts
    _, pullback, outputs = jax.vjp(functools.partial(_run, skeleton, fixed), moving, has_aux=True)
    return outputs, pullback


def _push(skeleton: Skeleton, parts: _Parts, changes: _Arrays) -> tuple[TracedRuns, TracedRuns]:
    moving, fixed = parts
    function = functools.partial(_run, skeleton, fixed)
    _, slopes, outputs = jax.jvp(function, (moving,), (changes,), has_aux=True)
    return outputs, slopes


def _pull(skeleton: Skeleton, pullback: _Pullback, weights: TracedRuns) -> tuple[_Arrays]:
    return pullback(weights)
