"""Independent checks that several test files use."""

import os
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
    """A slow case that CI leaves out, since a similar one stays in."""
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


def python(code, *arguments, **environment):
    """A process that runs the code."""
    head = "import sys, jax, numpy as np, jaxdrift as jd\n"
    command = [sys.executable, "-c", head + code, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment)
