"""Other worlds and optimisers beside a Numba loop, for erf with K = M = 2 at N = 1000."""

import functools
from typing import Any

import numba_worlds
import numpy as np
import optax
import scipy.linalg
from numba_worlds import Optimizer, World
from report import in_turns, options, report, timed
from simulate import check

import jaxdrift as jd

N, RUNS, ALPHA = 1000, 256, 4
ERF, EYE = jd.SCM(0.8, delta=0.2), np.eye(2)
R, Q = np.array([[0.3, 0.05], [0.1, 0.2]]), np.array([[0.6, 0.1], [0.1, 0.4]])
BETWEEN_TASKS = np.real(scipy.linalg.sqrtm([[1, 0.5], [0.5, 1]]))
WORLDS = {
    "two tasks": (
        {"tasks": jd.Tasks([1, 1], 0.5)},
        World(np.kron(BETWEEN_TASKS, EYE).reshape(2, 2, 4), diffusing=4),
    ),
    "rotation": ({"drift": "rotation"}, World(np.eye(2, 4)[None], rotates=True)),
    "adversary": ({"drift": "adversarial"}, World(EYE[None], flees=True)),
    "Anchored": (
        {"drift": jd.Anchored(0.5)},
        World(0.5**0.5 * np.hstack([EYE, EYE])[None], diffusing=2),
    ),
}
PLAIN, FIRST_LOSS = World(EYE[None], diffusing=2), float(ERF.error(jd.State(R, Q)))
FIRST_MOMENT = float(np.diag(ERF.averages(jd.State(R, Q)).aa).mean())
RMSPROP = {"eta": 0.2, "optimizer": jd.RMSprop(0.5)}
OPTIMIZERS = {
    "Momentum": ({"optimizer": jd.Momentum(0.5)}, Optimizer(momentum=0.5)),
    "Averaging": ({"optimizer": jd.Averaging(0.5)}, Optimizer(averaging=0.5)),
    "Feedback": ({"optimizer": jd.Feedback(0.5, 0.5)}, Optimizer(feedback=0.5, first=FIRST_LOSS)),
    "Spherical": ({"optimizer": jd.Spherical()}, Optimizer(spherical=True)),
    "RMSprop": (RMSPROP, Optimizer(rmsprop=0.5, first=FIRST_MOMENT)),
    "dropout": ({"dropout": 0.3}, Optimizer(dropout=0.3)),
}


def with_bands(count: int, world: World, **parts: Any) -> tuple[dict[str, Any], World]:
    spectrum = jd.Spectrum(np.linspace(0.1, 3, count))
    variances = np.asarray(spectrum.variances)[np.arange(N) * count // N]
    return {"spectrum": spectrum, **parts}, world._replace(deviations=variances**0.5)


def adam_row() -> dict[str, Any]:
    """Adam needs the weights engine. The two loops are checked against each other."""
    flow, start, runs = ERF.replace(**RMSPROP), jd.State(R, Q), 8
    model = flow.replace(optimizer=optax.adam(1.0, b2=1 - 1 / (0.5 * N)))
    loop = functools.partial(numba_worlds.run, PLAIN, Optimizer(adam=0.5), (0.2, 0.2), R, Q, N)
    ours = functools.partial(jd.simulate, model, N=N, runs=runs, start=start)
    W, B = map(np.stack, zip(*(loop(N, seed) for seed in range(32)), strict=True))
    found, _, compiling = timed(lambda: ours([1], runs=32), 1)
    for a, b in (W @ B.mT, np.asarray(found.R[:, 0])), (W @ W.mT, np.asarray(found.Q[:, 0])):
        assert np.all(abs(a.mean(0) - b.mean(0)) < 5 * np.sqrt((a.var(0) + b.var(0)) / 32))
    theirs, each = in_turns(lambda: loop(runs * ALPHA * N, 0), lambda: ours([ALPHA]))
    times = {"Numba (ns)": theirs, "jaxdrift (ns)": each}
    times = {name: 1e9 * x / (runs * ALPHA * N) for name, x in times.items()}
    return {"model": "optax.adam", **times, "ratio": theirs / each, "compilation (s)": compiling}


def row(name: str, parts: dict[str, Any], world: World, optimizer: Optimizer) -> dict[str, Any]:
    model, start = ERF.replace(**parts), jd.State(np.tile(R, len(world.A)), Q)
    rates = float(model.eta), float(model.delta)
    loop = functools.partial(numba_worlds.run, world, optimizer, rates, np.asarray(start.R), Q, N)
    W, B = map(np.stack, zip(*(loop(N, seed) for seed in range(32)), strict=True))
    check(model, W @ B.mT, W @ W.mT, 1, start)

    def ours(N_: int) -> jd.Runs:
        return jd.simulate(model, [ALPHA * N / N_], N=N_, runs=RUNS, start=start)

    runs, _, compiling = timed(lambda: ours(N), 1)
    check(model, runs.R[:, 0], runs.Q[:, 0], ALPHA, start)
    calls = lambda: loop(4 * N, 0), lambda: ours(N), lambda: ours(10**6)
    theirs, small, large = in_turns(*calls, rounds=2 if name == "32 bands" else 10)
    theirs, each = theirs / (4 * N), small / (RUNS * ALPHA * N)
    times = {"Numba (ns)": 1e9 * theirs, "jaxdrift (ns)": 1e9 * each, "ratio": theirs / each}
    return {"model": name, **times, "N = 10⁶ over 10³": large / small, "compilation (s)": compiling}


if __name__ == "__main__":
    args = options(__doc__, "worlds")
    rows = [row(name, *both, Optimizer()) for name, both in WORLDS.items()]
    rows += [row(name, parts, PLAIN, theirs) for name, (parts, theirs) in OPTIMIZERS.items()]
    rows += [row(f"{count} bands", *with_bands(count, PLAIN), Optimizer()) for count in (2, 32)]
    (parts, world), (more, momentum) = WORLDS["rotation"], OPTIMIZERS["Momentum"]
    rows += [row("Momentum, 2 bands, rotation", *with_bands(2, world, **parts, **more), momentum)]
    report([*rows, adam_row()], args)
