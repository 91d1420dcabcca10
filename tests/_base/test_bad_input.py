"""Bad input names its cause."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import xarray
from helpers import ERF, LVQ

import jaxdrift as jd
from jaxdrift._base.checks import NONNEGATIVE, all_hold, require

EYE = np.eye(2)
CORRUPT = eqx.tree_at(lambda model: model.gamma, ERF, jnp.array(-0.1))


def simulate(model=LVQ, alphas=(1,), **options):
    return jd.simulate(model, alphas, **{"N": 20} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.SCM(-1), "eta must be finite and >= 0, got -1"),
        (lambda: jd.LVQ(1, delta=np.nan), "delta .* got nan"),
        (lambda: jd.LVQ(1, gamma=np.inf), "gamma .* got inf"),
        (lambda: jd.LVQ(1, prior=1.2), r"prior must be in \[0, 1\], got 1.2"),
        (lambda: jd.LVQ(1, variances=(1, 0)), "variances.1 must be finite and > 0"),
        (lambda: jd.LVQ(1, variances=0.5), "variances must be two numbers"),
        (lambda: jd.LVQ(1, rule="lvq2"), "rule must be one of 'lvq1'"),
        (lambda: jd.SCM([0.1, 0.2]), "eta must be a single number.*sweep"),
        (lambda: jd.SCM(1, activation="ReLU"), "did you mean 'relu'"),
        (lambda: jd.SCM(1, K=0), "K must be an integer >= 1"),
        (lambda: ERF.replace(gama=1), "did you mean 'gamma'"),
        (lambda: jd.State(EYE, np.eye(3)), r"shape .* got \(2, 2\) and \(3, 3\)"),
        (lambda: jd.State([[1, 0], [0]], EYE), "R must be a rectangular array"),
        (lambda: LVQ.error(jd.State([EYE] * 2, [EYE] * 2)), "vmap for a batch"),
        (lambda: ERF.error(ERF.replace(K=3, M=1).start()), r"got \(3, 1\)"),
        (lambda: jd.RandomStart([[1, 2], [2, 1]]), "no vectors"),
        (lambda: jd.integrate(ERF, [1], start=jd.State(2 * EYE, EYE)), "no vectors.*-3"),
        (lambda: jd.integrate(ERF, [1], start=jd.State(0 * EYE, [[1, 0.5], [0, 1]])), "symmetric"),
        (lambda: jd.asymptote(ERF, start=jd.State(np.nan * EYE, EYE)), "start must be finite"),
        (lambda: jd.asymptote(ERF.replace(K=3), start=ERF.start()), r"R of shape \(3, 2\)"),
        (lambda: jd.integrate(ERF, [-1, 1]), r"not negative, got alphas\[0\] = -1"),
        (lambda: jd.integrate(ERF, [0, 2, 1]), r"sorted.*alphas\[1\] = 2"),
        (lambda: jd.integrate(ERF, np.ma.masked_equal([1, 2], 2)), r"masked or empty at \[1\]"),
        (lambda: jd.integrate(ERF, [1], max_steps=1e30), "max_steps must be at most"),
        (lambda: jd.integrate(ERF, []), "one or more times"),
        (lambda: jd.integrate(ERF, 10), "a list"),
        (lambda: jd.integrate(CORRUPT, [1]), "gamma"),
        (lambda: jd.asymptote(CORRUPT), "gamma"),
        (lambda: jd.optimize(CORRUPT), "gamma"),
        (lambda: simulate(CORRUPT), "gamma"),
        (lambda: simulate(ERF.replace(small_eta=True)), "Rescale"),
        (lambda: simulate(N=5, engine="overlaps"), r"at least K \+ 2M = 6"),
        (lambda: simulate(N=3), r"at least K \+ M = 4"),
        (lambda: simulate(ERF.replace(K=1, M=3), N=5), "N >= 2M = 6"),
        (lambda: simulate(LVQ.replace(delta=30)), "delta = 30.0 needs N >= delta"),
        (lambda: simulate(N=10**7, dtype="float32"), "float32"),
        (lambda: simulate(dtype="int32"), "float64 or float32"),
        (lambda: simulate(engine="overlap"), "did you mean 'overlaps'"),
        (lambda: simulate(runs=0), "runs must be"),
        (lambda: simulate(seed=-1), "seed must be"),
        (lambda: simulate(runs=10**12), "GiB of memory"),
        (lambda: simulate(N=10**12, engine="weights"), "GiB of memory"),
        (lambda: simulate(alphas=[1e30]), "examples"),
        (lambda: simulate(engine="overlaps", keep_weights=True), "needs engine='weights'"),
        (lambda: simulate(runs=2, start=jd.State([0 * EYE] * 3, [EYE] * 3)), "runs must be 3"),
        (lambda: jd.sample(LVQ, N=10**6, examples=10**9), "GiB of memory"),
        (lambda: jd.optimize(ERF, over="K"), "over must be one of 'eta'"),
        (lambda: jd.optimize(ERF, over=("eta", "eta")), "each once"),
        (lambda: jd.optimize(ERF, bounds={"eta": (2, 1)}), "low < high"),
        (lambda: jd.optimize(ERF, bounds={"gamma": (-1, 1)}), "low end"),
        (lambda: jd.optimize(ERF, "eta", bounds={"gamma": (0, 1)}), "key of bounds"),
        (lambda: jd.escape_time(ERF, 1.5), "fraction"),
        (lambda: jd.escape_time(ERF.replace(M=1)), "M >= 2"),
        (lambda: jd.critical(ERF, "drift"), "field must be one of"),
        (lambda: jd.critical(ERF, "delta", between=(1, 0)), "low < high"),
        (lambda: jd.sweep(jd.asymptote, ERF, {"detla": [0]}), "did you mean 'delta'"),
        (lambda: jd.sweep(jd.asymptote, ERF, {"delta": [0, -1]}), "delta must be"),
        (lambda: jd.sweep(jd.asymptote, ERF, {"delta": [0, np.nan]}), "delta must be"),
        (lambda: jd.sweep(jd.asymptote, ERF, {"delta": 0.1}), "a list"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.SCM("0.5"), "eta must be real numbers, got '0.5'"),
        (lambda: jd.SCM(None), "eta must be real numbers"),
        (lambda: jd.SCM(1, K=2.5), "K must be an integer"),
        (lambda: jd.SCM(1, small_eta="no"), "True or False"),
        (lambda: jd.asymptote(jd.SCM), "model must be a model"),
        (lambda: jd.asymptote(ERF, start=(EYE, EYE)), "must be a State"),
        (lambda: jd.integrate(ERF, [1], start=jd.RandomStart(EYE)), "it is for simulate"),
        (lambda: jd.plateau(LVQ), "no unspecialised state"),
        (lambda: simulate(progress="=1+1"), "progress must be True or False"),
        (lambda: jd.asymptote(ERF, throw="no"), "throw must be True or False"),
        (lambda: simulate(N=10.5), "N must be an integer"),
        (lambda: jd.optimize(ERF, objective=lambda model: model.start()), "one real number"),
    ],
)
def test_bad_types(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_runs_go_on_only_as_they_began():
    runs = simulate(engine="weights")
    with pytest.raises(ValueError, match="keep_weights=True"):
        simulate(alphas=[2], start=runs)
    with pytest.raises(ValueError, match="N must be 20"):
        simulate(alphas=[2], start=runs, N=30)
    with pytest.raises(ValueError, match="at or after 1"):
        jd.integrate(LVQ, [0.5], start=runs)


def test_numbers_in_any_container_are_good_input():
    variances = pandas.Series([0.64, 1.44], index=["b", "a"], dtype="Float64")
    assert eqx.tree_equal(LVQ.replace(variances=variances), LVQ)
    R = np.array([[0.1, 0.2], [0.3, 0.4]])
    for given in (
        pandas.DataFrame(R).convert_dtypes(),
        np.ma.masked_array(R),
        xarray.DataArray(R.T, dims=("teacher", "student")),
    ):
        np.testing.assert_array_equal(jd.State(given, EYE).R, R)


def test_a_condition_never_raises_for_numbers_that_grad_traces():
    def read(x):
        require([NONNEGATIVE.condition("x", x)])
        return x * all_hold([NONNEGATIVE.condition("x", x)])

    assert [jax.grad(read)(x) for x in (-1.0, 1.0)] == [0, 1]
    with pytest.raises(ValueError, match="x must be finite and >= 0"):
        jax.grad(lambda y: y * read(np.array(-1.0)))(1.0)
