"""Programs written against release 0.2.0 (4b5c53f), whose files are in data/release-0.2.0.

They stand for users' programs, so they are never adapted to a later release.
"""

import functools

import numpy as np

import jaxdrift as jd

PLAIN = jd.LVQ(1, delta=0.2, gamma=0.05, offset=1.5, variances=(0.64, 1.44), prior=0.4)
WORLD = jd.SCM(
    0.5,
    delta=0.1,
    K=3,
    M=2,
    drift=jd.Anchored(0.5),
    tasks=jd.Tasks([3, 1], similarity=0.5),
    optimizer=jd.Averaging(5, pull=0.1),
)
BANDED = PLAIN.replace(spectrum=jd.Spectrum([3, 0.5], [0.25, 0.75]))
MOMENTUM = BANDED.replace(optimizer=jd.Momentum(0.5))
THREE = jd.Prototypes(0.8, delta=0.03, gamma=0.03, labels=[0, 0, 1], variances=[1, 0.25])
TABLE = np.sin(np.arange(30 * 12).reshape(30, 12) ** 2.0)

simulate = functools.partial(jd.simulate, alphas=[0, 1, 3], N=40, runs=4, seed=7)


def rates(model):
    """Two real numbers whose names look like the parts of one, and a complex number."""
    return {"rate_real": model.eta, "rate_imag": model.delta, "z": model.gamma + 2j * model.eta}


GRID = {"eta": [1, 2, 3], "delta": [0.1, 0.2]}

RESULTS = {
    "overlaps-world": lambda: simulate(WORLD, engine="overlaps"),
    "overlaps-spectrum": lambda: simulate(BANDED, engine="overlaps"),
    "weights-momentum": lambda: simulate(MOMENTUM, engine="weights", keep_weights=True),
    "weights-data": lambda: simulate(jd.SCM(0.5, delta=0.1), N=12, data=TABLE, keep_weights=True),
    "moments": lambda: simulate(WORLD, keep_runs=False),
    "fixed-point": lambda: jd.asymptote(THREE),
    "fluctuations": lambda: jd.fluctuations(PLAIN.replace(drift=jd.Anchored(0.5)), [0, 1, 3], N=40),
    "optimum": lambda: jd.optimize(
        WORLD, "tasks.similarity", objective=lambda m: (m.tasks.similarity - 0.25) ** 2, scan=False
    ),
    "stream": lambda: jd.sample(WORLD, N=20, examples=10, seed=7),
    "sweep-eigenvalues": lambda: jd.sweep(jd.asymptote, PLAIN.replace(drift="rotation"), GRID),
    "sweep-rates": lambda: jd.sweep(rates, BANDED, GRID | {"rule": ["lvq1", jd.RSLVQ(0.5)]}),
}

# Each takes checkpoint=.
STUDIES = {
    "world": functools.partial(simulate, WORLD, engine="overlaps"),
    "sweep-integrate": functools.partial(jd.sweep, jd.integrate, PLAIN, GRID, alphas=[0, 1, 3]),
    "sweep-rates": functools.partial(jd.sweep, rates, PLAIN, GRID),
}
