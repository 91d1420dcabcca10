"""A step of the overlaps engine as the learner grows, and of the weights engine as N does.

The engines change their form with these sizes, so a cliff would show here. A step's time is the
difference between a call with examples and one without, which leaves out the record.
"""

import functools
from collections.abc import Callable

import numba_loop
from report import in_turns, options, report
from setting import Setting

import jaxdrift as jd

N, RUNS, RATES = 1000, 128, {"eta": 0.1, "delta": 0.01}
WORK = 2 * 10**6  # examples times K³, or times N for the weights engine: some tenths of a second


def erf(K: int, **parts: object) -> jd.SCM:
    return jd.SCM(**RATES, K=K, M=K).replace(**parts)


MODELS: dict[str, Callable[[int], jd.AbstractModel]] = {
    "erf": erf,
    "Softmax": lambda K: jd.Softmax(**RATES, clusters=range(K), label_noise=0.1),
    "Prototypes": lambda K: jd.Prototypes(**RATES, labels=range(K), clusters=range(K)),
    "Momentum": lambda K: erf(K, optimizer=jd.Momentum(0.5)),
    "rotation": lambda K: erf(K, drift="rotation"),
}


def step_nanoseconds(
    model: jd.AbstractModel, examples: int, N: int, runs: int, engine: str
) -> float:
    run = functools.partial(jd.simulate, model, N=N, runs=runs, engine=engine, progress=False)
    without, whole = in_turns(lambda: run([0]), lambda: run([examples / N]), rounds=3)
    return 1e9 * (whole - without) / (examples * runs)


def overlaps_row(K: int) -> dict[str, float]:
    examples = max(WORK // K**3, 2000)
    return {"K = M": K} | {
        f"{name} (ns)": step_nanoseconds(model(K), examples, N, RUNS // (1 + K // 8), "overlaps")
        for name, model in MODELS.items()
    }


def weights_row(N: int) -> dict[str, float]:
    examples, runs = WORK // N, 64 if N < 128 else 8
    ours = step_nanoseconds(erf(2), examples, N, runs, "weights")
    loop = functools.partial(numba_loop.run, Setting.of(erf(2), N), examples, 0)
    theirs = 1e9 * in_turns(loop, rounds=4)[0] / examples
    return {"K = M": 2, "N": N, "erf (ns)": ours, "Numba (ns)": theirs, "ratio": theirs / ours}


if __name__ == "__main__":
    args = options(__doc__, "sizes")
    rows = [*map(overlaps_row, (3, 4, 5, 8, 16)), *map(weights_row, (30, 100, 1500, 20_000))]
    report(rows, args)
