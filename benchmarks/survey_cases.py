"""The survey's cases, as the tables of an experiment file. So one text serves both interfaces."""

from typing import Any, NamedTuple

import numpy as np

type Table = dict[str, Any]

BASE = "erf"  # the part with which all others are compared
# These values stand for functions, which no experiment file can hold.
TANH, ADAM = "jax.numpy.tanh", "optax.adam"


class Size(NamedTuple):
    students: int  # and as many teachers, clusters or labels
    bands: int
    records: int
    N: int
    runs: int
    rows: int  # of a stream, or of a sample
    columns: int
    knots: int
    cells: int


SIZES = {
    "small": Size(2, bands=3, records=12, N=150, runs=20, rows=3000, columns=11, knots=6, cells=10),
    "large": Size(
        5, bands=24, records=150, N=1500, runs=200, rows=60_000, columns=170, knots=30, cells=150
    ),
}
END = 30  # the last α of a curve or a run


def models(size: Size) -> dict[str, Table]:
    """For each part, the model that has it. All but the other learners change the base model."""
    K, rates = size.students, {"eta": 0.4, "delta": 0.003}
    base, labels = {"kind": "SCM", "K": K, "M": K, **rates}, list(range(K))
    return {
        BASE: base,
        "relu": base | {"activation": "relu"},
        "linear": base | {"activation": "linear", "eta": 0.1},
        "tanh": base | {"activation": TANH},
        "readout": base | {"readout_eta": 0.1},
        "thresholds": base | {"threshold_eta": 0.1},
        "dropout": base | {"dropout": 0.2},
        "lvq": {"kind": "LVQ", **rates},
        "rslvq": {"kind": "LVQ", "rule": {"kind": "RSLVQ", "softness": 0.5}, **rates},
        "prototypes": {"kind": "Prototypes", "labels": labels, "clusters": labels, **rates},
        "softmax": {"kind": "Softmax", "clusters": labels, **rates},
        "momentum": base | {"optimizer": {"kind": "Momentum", "memory": 0.7}},
        "averaging": base | {"optimizer": {"kind": "Averaging", "memory": 3}},
        "feedback": base | {"optimizer": {"kind": "Feedback", "memory": 3, "power": 0.5}},
        "rmsprop": base | {"optimizer": {"kind": "RMSprop", "memory": 3}, "eta": 0.1},
        "spherical": base | {"optimizer": {"kind": "Spherical"}},
        "optax": base | {"optimizer": ADAM, "eta": 0.1},
        "rotation": base | {"drift": "rotation"},
        "adversary": base | {"drift": "adversarial"},
        "anchored": base | {"drift": {"kind": "Anchored", "share": 0.4}},
        "correlated": base | {"teacher_overlaps": 0.3},
        "tasks": base | {"tasks": {"kind": "Tasks", "weights": [2, 1], "similarity": 0.6}},
        "spectrum": base
        | {"spectrum": {"kind": "Spectrum", "variances": _evenly(0.3, 1.7, size.bands)}},
        "schedule": base | {"eta": {"schedule": "linear", "times": [0, 20], "values": [0.8, 0.4]}},
        "switch": base | {"switches": [{"kind": "Switch", "alpha": 12, "overlap": 0.6}]},
    }


def verbs(size: Size, model: Table) -> dict[str, Table]:
    """The arguments of each verb. After a hyphen, a name tells the variant of that verb."""
    alphas, eye = _evenly(0, END, size.records), np.eye(_students(model))
    runs = {"alphas": alphas, "N": size.N, "runs": size.runs}
    return {
        "integrate": {"alphas": alphas},
        "asymptote": {},
        "plateau": {},
        "fixed_point": {"guess": {"kind": "State", "R": (0.9 * eye).tolist(), "Q": eye.tolist()}},
        "escape_time": {},
        "critical": {},
        "fluctuations": {"alphas": alphas, "N": size.N},
        "simulate": runs,
        "simulate-weights": runs | {"engine": "weights", "runs": 4},
        "simulate-diffusion": runs | {"engine": "diffusion", "N": 100 * size.N},
        "sample": {"N": size.columns, "examples": size.rows},
        "replay": {"data": {"file": "stream.csv", "target": "y"}},
        "optimize": {"over": ["gamma"] if isinstance(model["eta"], dict) else ["eta", "gamma"]},
        "optimize_schedule": {"over": ["gamma"], "horizon": END, "knots": size.knots},
        "fit": {"alphas": alphas, "errors": (0.05 + 0.2 / (1 + np.array(alphas))).tolist()},
        "sweep": {"fn": "asymptote", "over": {"delta": _evenly(0.001, 0.01, size.cells)}},
    }


def stream(size: Size, model: Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a replay, and their targets: numbers for a committee machine, and else labels."""
    X = np.random.default_rng(0).normal(size=(size.rows, size.columns)).round(3)
    if model["kind"] == "SCM":
        return X, np.tanh(X[:, 0] + X[:, 1]).round(3)
    return X, np.argmax(X[:, : _students(model)], axis=1)


def _students(model: Table) -> int:
    return model.get("K") or len(model.get("clusters", (0, 1)))


def _evenly(first: float, last: float, count: int) -> list[float]:
    return np.linspace(first, last, count).tolist()
