"""The time of quadratures, of an optimal schedule, and of curves with many knots.

`--cases` chooses a group. A quadrature's time includes its check at a finer order.
"""

import functools
from collections.abc import Callable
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


type Tasks = dict[str, Callable[[], object]]

ERF = jd.SCM(0.5, delta=0.005)
TANH = ERF.replace(activation=jnp.tanh)
SEVEN = jd.Prototypes(0.5, delta=0.02, labels=(0, 1, 2, 0, 1, 2, 0), clusters=(0, 1, 2))


def softmax(labels: int) -> jd.Softmax:
    return jd.Softmax(0.5, delta=0.05, clusters=tuple(range(labels)))


def curve(name: str, model: jd.AbstractModel, end: int) -> Tasks:
    alphas = np.linspace(0, end, 201)
    return {f"{name}, to α = {end}": functools.partial(jd.integrate, model, alphas)}


def records(name: str, model: jd.AbstractModel) -> Tasks:
    """There are only 100 examples between two records, so most of the time is the records'."""
    call = functools.partial(jd.simulate, model, np.arange(1, 17), N=100, runs=64)
    return {f"{name}, 1024 records of runs": call}


def users_machine(K: int, activation: str, end: int) -> Tasks:
    # No affordable number of quasi-random points resolves these plateaus, so one is named.
    order = 2**15 if K > 2 else None
    model = Committee(0.5, delta=0.005, K=K, activation=activation, order=order)
    return curve(f"a user's {activation} machine with {2 * K} fields", model, end)


def quadratures() -> Tasks:
    return {
        **curve("tanh, K = M = 2", TANH, 800),
        **curve("tanh, K = M = 4", TANH.replace(K=4, M=4), 800),
        **curve("leaky ReLU, K = M = 2", ERF.replace(activation=jax.nn.leaky_relu), 150),
        "tanh, K = M = 2, the asymptote": functools.partial(jd.asymptote, TANH),
        **users_machine(2, "relu", 150),
        **curve("Softmax, 4 labels", softmax(4), 100),
        **records("Softmax, 5 labels", softmax(5)),
        **records("7 prototypes on 3 clusters", SEVEN),
    }


def classifiers() -> Tasks:
    tasks = curve("7 prototypes on 3 clusters", SEVEN, 20)
    for labels in 3, 5, 8, 16:
        tasks |= curve(f"Softmax, {labels} labels", softmax(labels), 100)
    for labels in 4, 8, 16:
        tasks |= records(f"Softmax, {labels} labels", softmax(labels))
    return tasks


def many_fields() -> Tasks:
    return users_machine(2, "erf", 800) | users_machine(3, "erf", 800) | users_machine(8, "erf", 50)


def schedules() -> Tasks:
    bounds = {"eta": (0.01, 2), "gamma": (0, 0.1)}
    best = functools.partial(jd.optimize_schedule, ERF, horizon=1000, bounds=bounds)
    tasks: Tasks = {"erf, schedules of η and γ with 50 knots, to α = 1000": best}
    for count in 100, 1000, 10_000:
        alphas = np.linspace(0, 100, count)
        model = jd.LVQ(jd.schedules.linear(alphas, 1 + 0.5 * np.sin(alphas)), delta=0.1)
        tasks[f"LVQ1, {count} knots and records"] = functools.partial(jd.integrate, model, alphas)
    return tasks


if __name__ == "__main__":
    groups = {group.__name__: group for group in (quadratures, classifiers, many_fields, schedules)}
    args = options(__doc__, "learners", cases=list(groups))
    times = {task: timed(call, 1)[1:] for task, call in groups[args.cases]().items()}
    report([{"task": k, "seconds": t, "compilation (s)": c} for k, (t, c) in times.items()], args)
