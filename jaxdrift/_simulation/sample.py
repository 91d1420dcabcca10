"""The drifting data itself."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks import integer
from .._host import check_memory
from .._models.base import AbstractModel, check_model
from .._results.runs import Stream
from .._results.status import Status, first_of
from . import random
from .limits import check_rates, float_type, rates_valid
from .weights import WeightsEngine


def sample(model: AbstractModel, *, N: int, examples: int, seed: Any = 0) -> Stream:
    """Inputs and their targets, from teachers that drift before each example.

    They are the data that run 0 of `simulate(..., engine="weights")` learns from with this seed.
    LVQ's targets are the labels 0 and 1; the SCM's include the label noise.

    >>> sample(jd.LVQ(eta=1, delta=1), N=200, examples=300).inputs.shape
    (300, 200)
    """
    check_model(model)
    engine = WeightsEngine(integer("N", N, model.shape[1]), float_type(jnp.result_type(float)))
    examples = integer("examples", examples, 1)
    check_rates(model, engine)
    check_memory(
        f"{examples:,} examples at N = {engine.N:,}",
        np.float64().itemsize * examples * engine.N + engine.footprint(model),
        "ask for fewer",
    )
    return _sample(engine, model, examples, random.index("seed", seed))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _sample(engine: WeightsEngine, model: AbstractModel, examples: int, seed: Array) -> Stream:
    key = random.run_keys(seed, jnp.array(0))

    def draw(B: Array, example: Array) -> tuple[Array, tuple[Array, Array]]:
        B, xi, seen = engine.present(model, key, B, example, True)
        return B, (xi, model.target(seen, engine.alpha(example)))

    B, (inputs, targets) = jax.lax.scan(
        draw, engine.basis(key, model.shape[1]), jnp.arange(examples)
    )
    valid = model.valid() & rates_valid(model, engine)
    missing = jnp.nan if jnp.issubdtype(targets.dtype, jnp.floating) else -1
    return Stream(
        model=model,
        code=first_of((~valid, Status.invalid_input)),
        inputs=jnp.where(valid, inputs, jnp.nan),
        targets=jnp.where(valid, targets, missing),
        B=jnp.where(valid, B, jnp.nan),
    )
