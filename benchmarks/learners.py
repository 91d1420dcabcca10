"""The time of an optimal schedule, of curves with many knots, and of quadratures."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from report import options, report, timed

import jaxdrift as jd


class Committee(jd.AbstractModel):
    """The SCM with K = M, as a user would write it: with no closed form for its step."""

    K: int = eqx.field(static=True, kw_only=True)
    activation: str = eqx.field(static=True, kw_only=True)

    def start(self) -> jd.State:
        return jd.SCM(1, K=self.K, M=self.K).start()

    def step(self, example: jd.Example, state: jd.State, alpha: Any = 0) -> jd.Step:
        h, b = example.h, example.b
        if self.activation == "relu":
            return jd.Step((jax.nn.relu(b).sum() - jax.nn.relu(h).sum()) * (h > 0))
        residual = jax.lax.erf(b / 2**0.5).sum() - jax.lax.erf(h / 2**0.5).sum()
        return jd.Step(residual * np.sqrt(2 / np.pi) * jnp.exp(-(h**2) / 2))

    def error(self, state: jd.State, alpha: Any = 0) -> jax.Array:
        return jd.SCM(1, K=self.K, M=self.K, activation=self.activation).error(state)


if __name__ == "__main__":
    args = options(__doc__, "learners")
    erf = jd.SCM(0.5, delta=0.005)
    tanh, bounds = erf.replace(activation=jnp.tanh), {"eta": (0.01, 2), "gamma": (0, 0.1)}
    tasks = {
        "erf, schedules of η and γ with 50 knots, to α = 1000": functools.partial(
            jd.optimize_schedule, erf, horizon=1000, bounds=bounds
        ),
        "tanh, K = M = 2, to α = 800": functools.partial(
            jd.integrate, tanh, np.linspace(0, 800, 201)
        ),
    }
    for K, activation, end in (2, "erf", 800), (2, "relu", 150), (3, "erf", 800), (8, "erf", 50):
        # No affordable number of quasi-random points resolves these plateaus, so one is named.
        order = 2**15 if K > 2 else None
        own = Committee(0.5, delta=0.005, K=K, activation=activation, order=order)
        task = f"a user's {own.activation} machine with {2 * K} fields, to α = {end}"
        tasks[task] = functools.partial(jd.integrate, own, np.linspace(0, end, 201))
    for count in 100, 1000, 10_000:
        alphas = np.linspace(0, 100, count)
        model = jd.LVQ(jd.schedules.linear(alphas, 1 + 0.5 * np.sin(alphas)), delta=0.1)
        tasks[f"LVQ1, {count} knots and records"] = functools.partial(jd.integrate, model, alphas)
    times = {task: timed(call, 1)[1:] for task, call in tasks.items()}
    report([{"task": k, "seconds": t, "compilation (s)": c} for k, (t, c) in times.items()], args)
