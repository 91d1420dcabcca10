"""Independent checks that several test files use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxdrift as jd
from jaxdrift._cli import app

STORED = Path(__file__).with_name("data")  # files that releases have written

# Every real field differs from its default, so that a wrong factor on any of them shows.
LVQ = jd.LVQ(eta=1, delta=0.2, gamma=0.05, offset=1.5, variances=(0.64, 1.44), prior=0.4)
ERF = jd.SCM(eta=0.5, delta=0.01, gamma=0.002, noise_std=0.1)
RELU = ERF.replace(activation="relu")
MODELS = {"lvq": LVQ, "erf": ERF, "relu": RELU}

START = jd.State([[0.3, 0.05], [0.1, 0.2]], [[0.6, 0.1], [0.1, 0.4]])
TWO_TASKS = jd.State(np.hstack([START.R, 0.5 * START.R]), START.Q)
SYMMETRIC = jd.State(np.zeros((2, 2)), np.eye(2))
IDENTICAL = jd.State(np.zeros((2, 2)), np.ones((2, 2)))
ZERO = jd.State(np.zeros((2, 2)), np.zeros((2, 2)))


class Perceptron(jd.AbstractModel):
    hebbian: bool = eqx.field(static=True, default=False)

    def start(self):
        return jd.State([[0]], [[1]])

    def step(self, example, state, alpha=0):
        target = jnp.sign(example.b)
        return jd.Step(a=target if self.hebbian else target * (example.h * target <= 0))

    def error(self, state, alpha=0):
        return jnp.arccos(state.R[0, 0] / jnp.sqrt(state.Q[0, 0])) / jnp.pi


class Linear(jd.AbstractModel):
    """Least mean squares, whose curves are known exactly for any spectrum."""

    def start(self):
        return jd.State([[0]], [[1]])

    def target(self, example, alpha=0):
        return example.b[0]

    def step(self, example, state, alpha=0):
        return jd.Step(a=example.b - example.h)

    def loss(self, example, state, alpha=0):
        return (example.b[0] - example.h[0]) ** 2 / 2


def run(*arguments):
    """The command line."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def slow(*values, **options):
    """A case of a parametrised test that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def rare(*values, **options):
    """A slow case that CI runs only in its turn, since a similar one always runs."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.rare], **options)


def approx(expected, **tolerances):
    """pytest's, which cannot take a JAX array as the expected value."""
    return pytest.approx(float(expected), **{name: float(x) for name, x in tolerances.items()})


def random_state(seed, K, M):
    W = np.random.default_rng(seed).normal(size=(K, K + M)) / np.sqrt(K + M)
    return jd.State(W[:, :M], W @ W.T)


def difference(function, model, path, step=1e-4):
    """The derivative in one field, from a central difference with a relative step."""
    value = float(model.parameters()[path])
    up, down = (function(model.replace(**{path: value * (1 + s)})) for s in (step, -step))
    return (np.asarray(up) - np.asarray(down)) / (2 * step * value)


def assert_gradient(gradient, function, model, rtol=1e-5, atol=1e-9):
    """Checks the derivative in every real field."""
    for path, value in gradient.parameters().items():
        expected = difference(function, model, path)
        np.testing.assert_allclose(value, expected, rtol=rtol, atol=atol, err_msg=path)


def all_numbers(result, axes):
    """A result's quantities side by side, after that many leading axes."""
    parts = [
        result.error,
        result.R,
        result.Q,
        *result.observables.values(),
        *result.extras.values(),
    ]
    return np.concatenate([np.reshape(x, (*x.shape[:axes], -1)) for x in parts], axis=-1)


def standard_errors_apart(first, second):
    """Between the means over the first axis of two independent samples."""
    variance = first.var(axis=0) / len(first) + second.var(axis=0) / len(second)
    return abs(first.mean(axis=0) - second.mean(axis=0)) / np.sqrt(variance)


def assert_follow_the_theory(model, other, start=None, N=3000, spread=True):
    """Runs have the mean and the spread of the model's theory, and not the mean of the other's."""
    alphas, count = [0.5, 2], 1024
    runs = all_numbers(jd.simulate(model, alphas, N=N, runs=count, start=start), 2)
    flow, wrong = (all_numbers(jd.integrate(x, alphas, start=start), 1) for x in (model, other))
    bound = 4.5 * runs.std(axis=0) / count**0.5 + 2 / N  # the mean of runs is off by O(1/N)
    assert np.all(abs(runs.mean(axis=0) - flow) < bound)
    assert np.any(abs(wrong - flow) > 4 * bound), "the test must tell the other model"
    if spread:
        expected = all_numbers(jd.fluctuations(model, alphas, N=N, start=start), 1)
        tolerance = 4.5 / (2 * count) ** 0.5 + 0.01
        np.testing.assert_allclose(runs.std(axis=0), expected, rtol=tolerance, atol=1e-9)


def assert_one_law(model, start, N):
    """Both engines sample one law at this N, which the test tells from that at 2N."""

    def features(engine, N):
        runs = jd.simulate(model, [2], N=N, runs=30_000, start=start, engine=engine)
        x = np.tanh(all_numbers(runs, 1))
        x = x[:, x.std(axis=0) > 1e-9]
        return np.hstack([x, x**2, x[:, 1:] * x[:, :-1]])

    short = features("overlaps", N)
    assert standard_errors_apart(short, features("weights", N)).max() < 4.5
    assert standard_errors_apart(short, features("overlaps", 2 * N)).max() > 10


def computed_anew(study, file, folder):
    """The study's result from a copy of that checkpoint, which must be kept aside unchanged."""
    path = Path(shutil.copy(file, folder))
    with pytest.warns(UserWarning, match=r"computed anew.*\.old-1"):
        result = study(checkpoint=path)
    assert Path(f"{path}.old-1").read_bytes() == file.read_bytes()
    return result


def python(code, *arguments, **environment):
    """A process that runs the code."""
    head = "import sys, jax, numpy as np, jaxdrift as jd\n"
    command = [sys.executable, "-c", head + code, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment)
