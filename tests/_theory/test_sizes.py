"""The theory refuses at once what cannot fit in memory, and nothing that can."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, rare

import jaxdrift as jd
from jaxdrift._base import host
from jaxdrift._results.starts import start_of_flow
from jaxdrift._theory import size
from jaxdrift._theory.chart import Chart


def scm(K, M=None, **more):
    return jd.SCM(0.5, delta=0.01, K=K, M=M or K, **more)


def banded(bands, **more):
    return scm(2, spectrum=jd.Spectrum(np.linspace(0.1, 3, bands)), **more)


@pytest.fixture(autouse=True)
def _16_gib(monkeypatch):
    """So that the answers do not depend on the machine."""
    for module in host, size:
        monkeypatch.setattr(module, "memory_limit", lambda: 16 * 2**30)


def assert_refused_at_once(call, message):
    begin = time.process_time()
    with pytest.raises(ValueError, match=f"GiB of memory.*{message}"):
        call()
    assert time.process_time() - begin < 2


@pytest.mark.parametrize(
    "verb",
    [
        lambda model: jd.integrate(model, [1]),
        jd.asymptote,
        jd.plateau,
        lambda model: jd.fixed_point(model, jd.State([[0]], [[1]])),
        jd.escape_time,
        jd.critical,
        lambda model: jd.fluctuations(model, [1], N=100),
        lambda model: jd.optimize(model, "eta"),
        lambda model: jd.optimize(model, "eta", objective=lambda x: jd.asymptote(x).error),
        lambda model: jd.optimize_schedule(model, horizon=1),
        lambda model: jd.fit(model, [1, 2], [0.2, 0.1]),
        lambda model: jd.sweep(jd.asymptote, model, {"eta": [0.1, 0.2]}),
        lambda model: jd.sweep(lambda x: jd.asymptote(x).error, model, {"eta": [0.1, 0.2]}),
        lambda model: jd.sweep(jd.critical, scm(2), {"K": [2, model.K]}),
        lambda model: jd.sweep(
            functools.partial(jd.integrate, alphas=[1]), scm(2), {"M": [2, model.M]}
        ),
        jax.jit(lambda model: jd.integrate(model, [1]).error),
        jax.grad(lambda model: jd.asymptote(model).error),
    ],
)
def test_every_verb_refuses_a_huge_network(verb):
    assert_refused_at_once(lambda: verb(scm(10**5)), r"fewer students \(K\)")


STARTS = jd.State(np.zeros((10**4, 2, 2)), np.tile(np.eye(2), (10**4, 1, 1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.integrate(scm(200), [1]), "students"),
        (lambda: jd.integrate(scm(64, activation="relu"), [1]), "students"),
        (lambda: jd.optimize(scm(16, activation="relu"), "eta"), "students"),
        (lambda: jd.asymptote(scm(100, activation=jnp.tanh)), "students"),
        (lambda: jd.integrate(scm(1, 10**5), [1]), "teachers"),
        (lambda: jd.integrate(scm(50, tasks=jd.Tasks([1] * 100)), [1]), "tasks"),
        (lambda: jd.integrate(jd.Prototypes(1, labels=[0, 1] * 100), [1]), "labels"),
        (
            lambda: jd.asymptote(Linear(1, order=2**22, spectrum=banded(500).spectrum)),
            "lower order",
        ),
        (lambda: jd.integrate(scm(2), range(10**10)), "times"),
        (lambda: jd.integrate(banded(1000), [1], start=STARTS), "starts"),
        (lambda: jd.asymptote(banded(20_000)), "Spectrum.of.*power_law"),
        (lambda: jd.asymptote(banded(1000, optimizer=jd.Momentum(1))), "optimizer"),
        (lambda: jd.integrate(banded(20_000), [1], solver="stiff"), "default solver"),
        (lambda: jd.fluctuations(banded(1000), [1], N=10**6), "bands"),
    ],
)
def test_every_way_to_be_large_is_named(call, message):
    assert_refused_at_once(call, message)


def test_large_solves_that_fit_are_let_through():
    for model in scm(32), scm(100), scm(32, activation="relu"), banded(20_000):
        size.check_size("integrate", model, range(100))
    for model in scm(16), scm(32), banded(1000):
        size.check_size("asymptote", model)


def test_whether_a_jacobian_fits_can_be_asked():
    assert size.size_with_jacobian(banded(32)) == (7 * 32, True)
    assert size.size_with_jacobian(banded(20_000), [1]) == (7 * 20_000, False)


@pytest.mark.parametrize(
    "model",
    [
        scm(3, 2, readout_eta=0.1, threshold_eta=0.1, tasks=jd.Tasks([1, 1], heads=True)),
        banded(3, optimizer=jd.Momentum(1), drift="rotation"),
        jd.LVQ(1, optimizer=jd.Feedback(0.5, 1)),
        Linear(1),
    ],
)
def test_the_coordinates_are_those_of_the_chart(model):
    chart = Chart.of(model, start_of_flow(model, None))
    assert size.size_with_jacobian(model).coordinates == len(chart.is_R)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "model", "arguments"),
    [
        ("integrate", scm(32), {"alphas": np.arange(32.0)}),
        rare("integrate", scm(12, activation="relu"), {"alphas": np.arange(32.0)}),
        rare("integrate", banded(200), {"alphas": np.arange(32.0), "solver": "stiff"}),
        rare("asymptote", banded(200), {}),
    ],
)
def test_the_estimate_is_near_the_compilers_own(verb, model, arguments):
    program = jax.jit(lambda model: jax.tree.leaves(getattr(jd, verb)(model, **arguments)))
    found = program.lower(model).compile().memory_analysis()
    actual = found.temp_size_in_bytes + found.output_size_in_bytes
    assert 1 / 3 < size.bytes_needed(verb, model, **arguments) / actual < 3
