"""The drifting data itself."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks import checks_passed, integer
from .._host import check_memory
from .._models.base import AbstractModel, checked
from .._models.contract import require_method
from .._programs.program import Program
from .._results.runs import Stream
from .._results.status import Status, first_of
from . import random
from .limits import check_rates, float_type, rates_valid
from .segments import Switches
from .weights import WeightsEngine


def sample(model: AbstractModel, *, N: int, examples: int, seed: Any = 0) -> Stream:
    """Inputs and their targets, from teachers that drift before each example.

    They are the data that run 0 of `simulate(..., engine="weights")` learns from with this seed.
    LVQ's targets are the labels 0 and 1; the SCM's include the label noise.

    >>> sample(jd.LVQ(eta=1, delta=1), N=200, examples=300).inputs.shape
    (300, 200)
    """
    model = checked(model)
    require_method(model, "target")
    engine = WeightsEngine(integer("N", N, model.shape[1]), float_type(jnp.result_type(float)))
    examples = integer("examples", examples, 1)
    model.timeline.check(0, examples / engine.N)
    check_rates(model, engine, 0, examples / engine.N)
    check_memory(
        f"{examples:,} examples at N = {engine.N:,}",
        np.float64().itemsize * examples * engine.N + engine.footprint(model),
        "ask for fewer",
    )
    seed = random.index("seed", seed)
    checks_passed()
    return _sample(engine, model, examples, seed)


@Program
def _sample(engine: WeightsEngine, model: AbstractModel, examples: int, seed: Array) -> Stream:
    key = random.run_keys(seed, jnp.array(0))

    def switched(B: Array, example: Any) -> Array:
        if not model.switches:
            return B
        switches = Switches.of(model, engine.N)

        def one(index: Array, B: Array) -> Array:
            own, rotation = switches.made(index, switches.rank(index), key)
            return engine.turned(rotation, own, B)

        due = jnp.sum(switches.examples < example), jnp.sum(switches.examples <= example)
        return jax.lax.fori_loop(*due, one, B)

    def draw(B: Array, example: Array) -> tuple[Array, tuple[Array, Array]]:
        now, _, alpha = engine.present_model(model, example)
        B, xi, seen = engine.present(model, key, switched(B, example), example, True)
        return B, (xi, jnp.asarray(now.target(seen, alpha)))

    B, (inputs, targets) = jax.lax.scan(
        draw, engine.basis(key, model.shape[1]), jnp.arange(examples)
    )
    B, end = switched(B, examples), examples / engine.N
    valid = model.valid(0.0, end) & rates_valid(model, engine, 0.0, end)
    missing = jnp.nan if jnp.issubdtype(targets.dtype, jnp.floating) else -1
    return Stream(
        model=model,
        code=first_of((~valid, Status.invalid_input)),
        inputs=jnp.where(valid, inputs, jnp.nan),
        targets=jnp.where(valid, targets, missing),
        B=jnp.where(valid, B, jnp.nan),
        seed=seed,
    )
