"""Programs written against release 0.3.0 (7b8ae79), whose files are in data/release-0.3.0.

They stand for users' programs, so they are never adapted to a later release.
"""

import functools

import numpy as np
import optax

import jaxdrift as jd

X = np.sin(np.arange(60 * 5).reshape(60, 5) ** 2.0)
NUMBERS = X @ np.linspace(-1, 1, 5)
WORDS = np.array(["low", "middle", "high"])[np.digitize(NUMBERS, [-0.4, 0.4])]

LVQ = jd.LVQ(1, delta=0.2, gamma=0.05)
SOFTMAX = jd.Softmax(0.5, clusters=[0, 1, 2], threshold_eta=0.05)
LINEAR = jd.SCM(0.1, K=1, M=1, activation="linear", delta=0.01, noise_std=0.3)
RMSPROP = LINEAR.replace(optimizer=jd.RMSprop(2))
ADAM = LINEAR.replace(optimizer=optax.adam(1.0))
DROPOUT = jd.SCM(0.8, delta=0.01, dropout=0.3)

simulate = functools.partial(jd.simulate, alphas=[0, 1, 3], runs=4, seed=7)
leap = functools.partial(simulate, N=10**5, engine="diffusion")

RESULTS = {
    "replay-words": lambda: jd.replay(SOFTMAX, X[:40], WORDS[:40], test=(X[40:], WORDS[40:])),
    "replay-delayed": lambda: jd.replay(RMSPROP, X[:40], NUMBERS[:40], delay=3),
    "replay-optax": lambda: jd.replay(ADAM, X[:40], NUMBERS[:40]),
    "replay-means": lambda: jd.replay(LINEAR, X[:40], NUMBERS[:40], keep_rows=False),
    "leaps": lambda: leap(LVQ),
    "leaps-moments": lambda: leap(LVQ, keep_runs=False),
    "weights-optax": lambda: simulate(ADAM, N=20, keep_weights=True),
    "overlaps-rmsprop": lambda: simulate(RMSPROP, N=40, engine="overlaps"),
    "curve-dropout": lambda: jd.integrate(DROPOUT, [0, 1, 3]),
    "fit-loss": lambda: jd.fit(
        LINEAR, [5, 10, 20, 40], [0.29, 0.17, 0.11, 0.10], "delta", quantity="loss"
    ),
    "optimum": lambda: jd.optimize(LVQ, "eta"),
    "schedule": lambda: jd.optimize_schedule(LVQ, "eta", horizon=5, knots=3),
    "sweep-replay": lambda: jd.sweep(
        jd.replay, LINEAR, {"eta": [0.1, 0.3]}, X=X, y=NUMBERS, keep_rows=False
    ),
}

# Each takes checkpoint=.
STUDIES = {
    "leaps": functools.partial(leap, LVQ, alphas=np.arange(0, 40, 4)),
    "rmsprop": functools.partial(simulate, RMSPROP, N=40, engine="overlaps"),
    "optax": functools.partial(simulate, ADAM, N=20),
    "sweep-integrate": functools.partial(
        jd.sweep, jd.integrate, DROPOUT, {"eta": [0.5, 1, 1.5], "delta": [0.1, 0.2]}, alphas=[1, 3]
    ),
    "sweep-replay": functools.partial(
        jd.sweep, jd.replay, LINEAR, {"eta": np.linspace(0.1, 0.6, 6)}, X=X, y=NUMBERS
    ),
}
