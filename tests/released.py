"""Programs written against release 0.1.0 (3c23dd5), whose output is in data/release-0.1.0.

They stand for users' programs, so they change only by an upgrade step of the changelog. `Margin`
has taken one: its fields `jitter` and `method` were called `spectrum` and `optimizer`.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxdrift as jd
from jaxdrift.schedules import linear, periodic, steps


class Margin(jd.AbstractModel):
    """A user's learner with an `__init__` of its own, an extra, a noise and an observable."""

    margin: float
    jitter: float
    method: str = eqx.field(static=True)

    noises = 1

    def __init__(
        self, eta, margin=1, jitter=0.2, method="", delta=0, gamma=0, switches=(), order=None
    ):
        self.eta, self.delta, self.gamma = eta, delta, gamma
        self.switches, self.order = switches, order
        self.margin, self.jitter, self.method = margin, jitter, method

    def start(self):
        return jd.State([[0.1]], [[1]], bias=[0.2])

    def step(self, example, state, alpha=0):
        target = jnp.sign(example.b)
        a = target * jax.nn.sigmoid(self.margin - target * (example.h + state.bias))
        return jd.Step(a + self.jitter * example.noise, 0.1, {"bias": a})

    def error(self, state, alpha=0):
        return jnp.arccos(state.R[0, 0] / jnp.sqrt(state.Q[0, 0])) / jnp.pi

    def observables(self, state, alpha=0):
        return {"length": jnp.sqrt(state.Q[0, 0])}


PLAIN = jd.LVQ(1, delta=0.2, gamma=0.05, offset=1.5, variances=(0.64, 1.44), prior=0.4)
CHANGING = jd.SCM(
    steps([1], [1, 0.5]),
    delta=linear([0.5, 2], [0, 0.6]),
    gamma=periodic(0.05, 0.03, 1.3),
    noise_std=lambda alpha: 0.3 / (1 + alpha),
    readout_eta=0.4,
    switches=[jd.Switch(2, -0.5), jd.Switch(0.6, 0.3), jd.Switch(2, 0.8)],
)
WIDE = jd.SCM(0.3, delta=0.1, K=4, M=3, activation="relu")
OWN = Margin(1.5, 0.7, method="plain", delta=0.1, gamma=0.2)

STATE = jd.State([[0.3, 0.05], [0.1, 0.2]], [[0.6, 0.1], [0.1, 0.4]])
# Two cases avoid what the release itself gave differently with other libraries: the eigenvectors
# of a repeated eigenvalue, and the root of the rounding error in a scheduled δ of zero.
UNEVEN = jd.State(0.1 * np.eye(4, 3), np.diag([0.3, 0.5, 0.8, 1.2]) + 0.07)
NEVER_AT_REST = CHANGING.replace(delta=linear([0.5, 2], [0.1, 0.6]))
RANDOM = jd.RandomStart([[1, 0.6], [0.6, 0.5]])
BATCH = jd.State(
    np.linspace(0, 1, 300)[:, None, None] * np.asarray(STATE.R), np.tile(STATE.Q, (300, 1, 1))
)

simulate = functools.partial(jd.simulate, alphas=[0, 1, 3], N=20, runs=8, seed=7)


def continued(engine):
    options = {"engine": engine, "keep_weights": engine == "weights"}
    first = simulate(CHANGING, alphas=[2], start=STATE, first_run=5, **options)
    return jd.simulate(CHANGING, [2, 3], N=20, start=first, **options)


def both_engines(engine):
    run = functools.partial(simulate, engine=engine)
    return {
        f"{engine}-default": lambda: run(PLAIN),
        f"{engine}-state": lambda: run(CHANGING, start=STATE),
        f"{engine}-random": lambda: run(CHANGING, start=RANDOM),
        f"{engine}-continued": lambda: continued(engine),
        f"{engine}-own": lambda: run(OWN),
        f"{engine}-float32": lambda: run(PLAIN, dtype="float32"),
        f"{engine}-wide": lambda: run(
            WIDE, N=131, runs=2, start=UNEVEN if engine == "weights" else None
        ),
    }


RESULTS = {
    **both_engines("overlaps"),
    **both_engines("weights"),
    "sample": lambda: jd.sample(NEVER_AT_REST, N=10, examples=30, seed=7),
    "curve-own": lambda: jd.integrate(OWN.replace(margin=0.8), [0, 1, 3]),
}


def traced(model):
    return {"flow": model.flow(STATE).R, "sum": 10 * model.eta + model.delta}


def untraceable(model):
    return 10 * float(model.eta) + float(model.delta)


def mean_error(model):
    return simulate(model).error.mean(axis=0)


GRID = {"eta": [1, 2, 3], "delta": [0.1, 0.2, 0.3, 0.4, 0.5]}
RATES = {"eta": [0.5, 1, 1.5, 2, 2.5]}

# Each takes checkpoint=.
STUDIES = {
    "runs": functools.partial(simulate, PLAIN, runs=300),
    "moments": functools.partial(simulate, PLAIN, runs=300, keep_runs=False),
    "starts": functools.partial(simulate, PLAIN, runs=300, start=BATCH),
    "weights": functools.partial(simulate, CHANGING, start=RANDOM, keep_weights=True),
    "own": functools.partial(simulate, OWN),
    "sweep-asymptote": functools.partial(jd.sweep, jd.asymptote, PLAIN, GRID),
    "sweep-traced": functools.partial(jd.sweep, traced, PLAIN, GRID),
    "sweep-untraceable": functools.partial(jd.sweep, untraceable, PLAIN, GRID),
    "sweep-simulate": functools.partial(jd.sweep, simulate, PLAIN, RATES),
    "sweep-mean": functools.partial(jd.sweep, mean_error, PLAIN, RATES),
    "sweep-seeds": functools.partial(jd.sweep, simulate, PLAIN, {"seed": [1, 2, 3, 4]}),
}
