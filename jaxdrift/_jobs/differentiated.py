"""Derivatives of runs outside a `jit`: in tiles, on all cores, with our own compiler options.

Within a caller's program XLA would run the tiles one after another, in narrower vector registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import zero_from_primal

from .._base.checks import is_staging, is_traced
from .._base.host import compiler_options
from .._jax.derivatives import varying
from .._jax.linear import linearly
from .._jax.program import Frame, Program
from .._simulation import random
from .._simulation.one_loop import in_one_loop
from .._user_code.reading import last_reading
from . import devices
from .job import Job, tile_size
from .threads import in_parallel


def traced_runs(job: Job) -> tuple[Any, Any, Any, Any]:
    """What `in_one_loop` gives for the job's runs."""

    def arguments(runs: np.ndarray, origin: Any) -> tuple[Any, ...]:
        times = job.clock, job.switch_ranks, job.alphas
        return job.engine, job.model, job.seed, job.first_run + runs, origin, *times

    whole = arguments(np.arange(job.runs), job.origin)
    values = jax.lax.stop_gradient([x for x in jax.tree.leaves(whole) if is_traced(x)])
    if is_staging() or is_traced(values) or last_reading(job.model).reads_traced:
        return _runs(*whole)
    count = -(-job.runs // tile_size(job))
    # The last tile is filled up with copies of the last run.
    numbers = np.arange(count * -(-job.runs // count)).clip(max=job.runs - 1).reshape(count, -1)
    tiles = [
        arguments(runs, jax.tree.map(lambda x, r=runs: x[r] if len(x) > 1 else x, job.origin))
        for runs in numbers
    ]
    found = _in_threads(tiles, short_sums=job.engine.name != "weights")
    joined = jax.tree.map(lambda *x: jnp.concatenate(x)[: job.runs], *(x[1:] for x in found))
    return found[0][0], *joined  # pyright: ignore[reportReturnType]


def _runs(engine: Any, model: Any, seed: Any, numbers: Any, *rest: Any) -> Any:
    return in_one_loop(engine, model, random.run_keys(seed, numbers), *rest)


def _in_threads(tiles: list[Any], short_sums: bool) -> list[Any]:
    """`_runs` for the arguments of each tile, with derivatives in both modes."""
    frame = Frame.split(tiles[0])[0]
    each = functools.partial(_each, short_sums=short_sums)

    def derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
        moving = varying(tangents[0][0])
        parts = [eqx.partition(x, moving) for x in primals[0]]
        changes = [eqx.filter(x, moving) for x in tangents[0]]
        outputs, pullbacks = each(_forward, frame, parts)
        reals = eqx.filter(outputs, eqx.is_inexact_array)
        # `linearly` takes flat lists of arrays.
        given = parts, pullbacks

        def apply(known: Any, flat: Any) -> list[Any]:
            found = each(_pushed, frame, _like(given, known)[0], _like(changes, flat))
            return jax.tree.leaves(found)

        def transpose(known: Any, flat: Any) -> list[Any]:
            found = each(_pulled, frame, _like(given, known)[1], _like(reals, flat))
            return jax.tree.leaves(found)

        lists = map(jax.tree.leaves, (given, changes, outputs, reals))
        found, slopes = linearly(apply, transpose, *lists)
        zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), outputs)
        return _like(outputs, found), eqx.combine(_like(reals, slopes), zeros)

    whole = jax.custom_jvp(lambda tiles: [_runs(*frame.join(arrays)) for arrays in tiles])
    whole.defjvp(derivative, symbolic_zeros=True)
    return whole([Frame.split(x)[1] for x in tiles])


def _like(tree: Any, leaves: Any) -> Any:
    return jax.tree.structure(tree).unflatten(leaves)


def _each(
    function: Callable[..., Any], frame: Frame, *arguments: Any, short_sums: bool
) -> list[list[Any]]:
    """Maps a function over the tiles, and gives a list for each of its results."""
    program, tiles, found = _program(function, short_sums), zip(*arguments, strict=True), []
    if is_traced(arguments):  # as for a Jacobian or a second derivative
        found = [program(frame, *tile) for tile in tiles]
    else:
        in_parallel(
            lambda tile, _: jax.block_until_ready(program(frame, *tile)),
            tiles,
            devices.threads(),
            lambda _, results: found.append(results),
        )
    return list(map(list, zip(*found, strict=True)))


@functools.cache
def _program(function: Callable[..., Any], short_sums: bool) -> Program:
    return Program(function, functools.partial(compiler_options, short_sums))


def _restricted(frame: Frame, fixed: Any, moving: Any) -> tuple[Any, Any]:
    """The real outputs and all outputs, as functions of the moving arrays."""
    outputs = _runs(*frame.join(eqx.combine(moving, fixed)))
    return eqx.filter(outputs, eqx.is_inexact_array), outputs


def _forward(frame: Frame, parts: Any) -> tuple[Any, Any]:
    function = functools.partial(_restricted, frame, parts[1])
    _, pullback, outputs = jax.vjp(function, parts[0], has_aux=True)
    return outputs, pullback


def _pushed(frame: Frame, parts: Any, changes: Any) -> tuple[Any, Any]:
    function = functools.partial(_restricted, frame, parts[1])
    _, slopes, outputs = jax.jvp(function, (parts[0],), (changes,), has_aux=True)
    return outputs, slopes


def _pulled(frame: Frame, pullback: Any, weights: Any) -> tuple[Any]:
    return pullback(weights)
