"""A solve that cannot fit in memory is refused: an absurd one at once, and any other once it is
compiled.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import rare

import jaxdrift as jd
from jaxdrift._base import host
from jaxdrift._core.world import layout_of
from jaxdrift._results.starts import start_of_flow
from jaxdrift._theory import size
from jaxdrift._theory.chart import Chart
from jaxdrift._theory.solvers import default_solver


def scm(K, M=None, **more):
    return jd.SCM(0.5, delta=0.01, K=K, M=M or K, **more)


def banded(bands, **more):
    return scm(2, spectrum=jd.Spectrum(np.linspace(0.1, 3, bands)), **more)


@pytest.fixture(autouse=True)
def _16_gib(monkeypatch):
    """So that the answers do not depend on the machine."""
    for module in host, size:
        monkeypatch.setattr(module, "memory_limit", lambda: 16 * 2**30)


def assert_refused_by_the_bound(call, message):
    with pytest.raises(ValueError, match=rf"overlaps\) would need .* GiB of memory.*{message}"):
        call()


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
def test_every_verb_refuses_a_huge_network_before_it_makes_a_start(verb, monkeypatch):
    huge, small_start = scm(10**5), jd.SCM.start

    def start(model):
        assert max(model.shape) < 10**5
        return small_start(model)

    monkeypatch.setattr(jd.SCM, "start", start)
    assert_refused_by_the_bound(lambda: verb(huge), r"fewer students \(K\)")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.integrate(scm(400), [1]), "students"),
        (lambda: jd.asymptote(scm(150, activation=jnp.tanh)), "students"),
        (lambda: jd.integrate(scm(1, 10**5), [1]), "teachers"),
        (lambda: jd.integrate(scm(50, tasks=jd.Tasks([1] * 100)), [1]), "tasks"),
        (lambda: jd.integrate(scm(2), range(10**10)), "times"),
        (lambda: jd.asymptote(banded(20_000)), "Spectrum.of.*power_law"),
        (lambda: jd.asymptote(banded(2000, optimizer=jd.Momentum(1))), "optimizer"),
        (lambda: jd.integrate(banded(20_000), [1], solver="stiff"), "default solver"),
        (lambda: jd.fluctuations(banded(1000), [1], N=10**6), "bands"),
    ],
)
def test_every_way_to_be_large_is_named(call, message):
    assert_refused_by_the_bound(call, message)


def test_the_integrals_of_many_relu_students_are_refused_before_their_tables_are_made():
    with pytest.raises(ValueError, match=r"100 ReLU students.*GiB of memory"):
        jd.integrate(scm(100, activation="relu"), [1])


def test_the_orthants_of_many_prototypes_are_refused_before_they_are_traced():
    with pytest.raises(ValueError, match=r"200 students with labels.*GiB of memory"):
        jd.integrate(jd.Prototypes(1, labels=[0, 1] * 100), [1])


def test_large_solves_that_fit_are_let_through():
    for model in scm(32), scm(100), scm(32, activation="relu"), banded(20_000):
        size.check_size("integrate", model, range(100))
    for model in scm(16), scm(32), banded(1000):
        size.check_size("asymptote", model, matrices=size.WITH_JACOBIAN)


def test_the_stiff_solver_is_chosen_only_if_its_jacobian_fits(monkeypatch):
    model = banded(200)
    start = start_of_flow(model, None)
    assert default_solver(model, start, 1e9).is_stiff
    monkeypatch.setattr(size, "memory_limit", lambda: 2**27)
    assert not default_solver(model, start, 1e9).is_stiff


@pytest.mark.parametrize(
    "model",
    [scm(3, 2, tasks=jd.Tasks([1, 1])), banded(3, optimizer=jd.Momentum(1), drift="rotation")],
)
def test_the_overlaps_are_those_of_the_chart(model):
    chart = Chart.of(model, start_of_flow(model, None))
    assert size.count_overlaps(layout_of(model)) == chart.dimension


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda: jd.integrate(scm(40), [1]),
        rare(lambda: jd.sweep(jd.integrate, scm(40), {"eta": [0.1, 0.2]}, alphas=[1])),
    ],
)
def test_averages_that_do_not_fit_are_refused_once_they_are_compiled(call, monkeypatch):
    monkeypatch.setattr(host, "memory_limit", lambda: 2**26)
    with pytest.raises(ValueError, match=r"compiled program.*GiB of memory.*fewer students"):
        call()


@pytest.mark.slow
@pytest.mark.rare
@pytest.mark.parametrize(
    ("verb", "model", "arguments", "matrices"),
    [
        ("integrate", scm(32, small_eta=True), {"alphas": np.arange(32.0)}, 0),
        ("asymptote", banded(200), {}, size.WITH_JACOBIAN),
    ],
)
def test_the_bound_is_below_the_compilers_own_count(verb, model, arguments, matrices):
    program = jax.jit(lambda model: jax.tree.leaves(getattr(jd, verb)(model, **arguments)))
    found = program.lower(model).compile().memory_analysis()
    bound = size._least_bytes(layout_of(model), len(arguments.get("alphas", ())), matrices)
    assert bound < found.temp_size_in_bytes + found.output_size_in_bytes
