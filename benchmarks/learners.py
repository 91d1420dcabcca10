"""The time of an optimal schedule, of curves with many knots, and of quadratures."""

import functools

import jax.numpy as jnp
import numpy as np
from report import options, report, timed

import jaxdrift as jd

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
        "tanh, K = M = 4, to α = 3000": functools.partial(
            jd.integrate, tanh.replace(K=4, M=4), np.linspace(0, 3000, 201)
        ),
    }
    for count in 100, 1000, 10_000:
        alphas = np.linspace(0, 100, count)
        model = jd.LVQ(jd.schedules.linear(alphas, 1 + 0.5 * np.sin(alphas)), delta=0.1)
        tasks[f"LVQ1, {count} knots and records"] = functools.partial(jd.integrate, model, alphas)
    times = {task: timed(call, 1)[1:] for task, call in tasks.items()}
    report([{"task": k, "seconds": t, "compilation (s)": c} for k, (t, c) in times.items()], args)
