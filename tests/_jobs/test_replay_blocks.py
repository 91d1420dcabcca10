"""A plain replay, which reads its table in blocks: its numbers, its memory and its compilation."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from helpers import approx, rare, slow
from scipy.special import log_softmax

import jaxdrift as jd
from jaxdrift._base import host

MODEL = jd.Softmax(0.4, clusters=(0, 1, 2), gamma=0.01)
WIDE = 16_000, 301  # a table of more than two blocks


def stream(rows, N):
    """Its last column is constant for the first 70 rows."""
    X = np.random.default_rng(0).normal(size=(rows, N))
    X[:70, -1] = 0
    return X + 100, X[:, :3].argmax(axis=1)


def plain_softmax(X, y, delay):
    """The twin of `replay` for `MODEL`: each row's loss, and the last students."""
    (count, N), shifted = X.shape, X - X[0]
    seen = np.arange(1, count + 1)[:, None]
    means = shifted.cumsum(axis=0) / seen
    deviations = np.sqrt((shifted**2).cumsum(axis=0) / seen - means**2)
    rows, W = (shifted - means) / np.where(deviations > 0, deviations, 1), np.zeros((3, N))
    fields = np.empty((count, 3))
    for t in range(count):
        fields[t] = W @ rows[t]
        if (old := t - delay) >= 0:
            odds = np.exp(W @ rows[old])
            a = np.eye(3)[y[old]] - odds / odds.sum()
            W = (1 - 0.01 / N) * W + 0.4 / N * np.outer(a, rows[old])
    return -log_softmax(fields, axis=1)[np.arange(count), y], W


@pytest.mark.parametrize(
    ("rows", "N", "delay"),
    [(*WIDE, 0), (333, 21, 0), slow(*WIDE, 7001), slow(333, 21, 70), rare(140_000, 5, 0)],
)
def test_the_blocks_give_the_numbers_of_a_plain_loop(rows, N, delay):
    X, y = stream(rows, N)
    found, (losses, W) = jd.replay(MODEL, X, y, delay=delay), plain_softmax(X, y, delay)
    np.testing.assert_allclose(found.losses, losses, atol=1e-10)
    np.testing.assert_allclose(found.W, W, atol=1e-11)
    assert found.loss == approx(losses.mean(), rel=1e-12)


def test_a_table_gives_the_same_digits_however_it_lies_in_memory():
    X, y = stream(*WIDE)
    X = X.astype(np.float32).astype(float)
    expected, moved = jd.replay(MODEL, X, y).losses, np.empty(X.size + 3)[3:].reshape(X.shape)
    moved[:] = X
    for table in moved, np.asfortranarray(X), pandas.DataFrame(X), X.astype(np.float32):
        np.testing.assert_array_equal(jd.replay(MODEL, table, y).losses, expected)
    first = jd.replay(MODEL, X[:9001], y[:9001])
    second = jd.replay(MODEL, X[9001:], y[9001:], start=first)
    np.testing.assert_array_equal(np.append(first.losses, second.losses), expected)


@pytest.mark.parametrize("delay", [0, slow(7)])
def test_another_number_of_rows_compiles_nothing(delay, caplog):
    X, y = stream(*WIDE)

    def replay(rows):
        first = jd.replay(MODEL, X[:rows], y[:rows], delay=delay, labels=range(3))
        return jd.replay(MODEL, X[:rows], y[:rows], start=first, test=(X[:rows], y[:rows]))

    replay(50)
    with jax.log_compiles():
        for rows in 1, 777, len(X):
            assert np.isfinite(replay(rows).test_error)
    assert not [message for message in caplog.messages if "Compiling" in message]


def test_a_plain_call_copies_no_table():
    X, y = np.random.default_rng(0).random((60_000, WIDE[1])), np.arange(60_000) % 3
    tracemalloc.start()
    try:
        jd.replay(MODEL, X, y)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 2


def test_the_copy_that_a_delay_needs_is_refused_if_it_does_not_fit(monkeypatch):
    X, y = stream(*WIDE)
    monkeypatch.setattr(host, "memory_limit", lambda: 2**26 + X.nbytes / 2)
    assert jd.replay(MODEL, X, y).ok
    with pytest.raises(ValueError, match=r"16,000 × 301 numbers would need .* in pieces"):
        jd.replay(MODEL, X, y, delay=1)


@pytest.mark.parametrize("scale", [True, slow(False)])
def test_squares_that_overflow_are_refused(scale):
    X, y = stream(333, 21)
    X[200, 4] = 1e200
    with pytest.raises(ValueError, match="overflow"):
        jd.replay(MODEL, X, y, scale=scale)


@pytest.mark.slow
def test_a_sweep_moves_the_same_prototypes_as_a_plain_call():
    """The first scaled row is zero, and so equally near to all of them but for rounding."""
    model, (X, y) = jd.Prototypes(0.3, labels=(0, 1, 2) * 2, clusters=(0, 1, 2)), stream(333, 21)

    def last_students(model):
        return jnp.stack([jd.replay(model, X, y, seed=seed).W for seed in range(4)])

    swept = jd.sweep(last_students, model, {"eta": [0.3, 1]}).value
    np.testing.assert_allclose(swept[0], last_students(model), atol=1e-12)


class Repelling(jd.AbstractModel):
    """It reads Q off its diagonal, and sorts, which cannot be done within one kernel."""

    def start(self):
        return jd.State(np.zeros((2, 1)), np.eye(2))

    def loss(self, example, state, alpha):
        return (jnp.sort(example.h)[1] - example.target) ** 2 + state.Q[0, 1]

    def step(self, example, state, alpha):
        return jd.Step(a=example.target - example.h - state.Q[0, 1])


def test_a_learner_that_sorts_and_reads_all_of_Q_is_its_plain_loop():
    X, W = stream(100, 21)[0] - 100, np.eye(2, 21)
    y = X[:, 0] - X[:, 1]
    found, losses = jd.replay(Repelling(0.2), X, y, scale=False, start=W), []
    for x, target in zip(X, y, strict=True):
        losses.append((max(W @ x) - target) ** 2 + W[0] @ W[1])
        W = W + 0.2 / 21 * np.outer(target - W @ x - W[0] @ W[1], x)
    np.testing.assert_allclose(found.losses, losses, atol=1e-12)
