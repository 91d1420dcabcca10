"""The tuned pieces of the engines beside their plain twins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

from jaxdrift._jax.unroll import unroll_arrays
from jaxdrift._simulation import engine, random
from jaxdrift._simulation.random import Chi
from jaxdrift._simulation.small_matrices import cholesky, whiten
from jaxdrift._simulation.weights import WeightsEngine

WORDS = np.append(
    np.random.default_rng(0).integers(0, 2**32, 9996), [0, 2**30, 2**31, 2**32 - 1]
).astype(np.uint32)


def test_threefry_gives_jaxs_own_bits():
    key = WORDS[:2]
    ours = jax.jit(random.threefry)(tuple(key), tuple(WORDS.reshape(2, -1)))
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(key, WORDS))


def test_a_table_holds_the_normals_of_its_counters():
    """Among so many words, some have the bits of a NaN or a subnormal while they are stored."""
    key = tuple(WORDS[:2])
    words = random.threefry(
        key, (np.array([[3], [4]], np.uint32), np.arange(2000, dtype=np.uint32))
    )
    table = jax.jit(lambda key: random.table(key, 3, 2, 3999, np.float64))(key)
    np.testing.assert_allclose(
        table, np.hstack(np.split(random.normals(words, float), 2))[:, :3999], atol=1e-14
    )


@pytest.mark.parametrize(("dtype", "within"), [(np.float64, 1e-14), (np.float32, 3e-5)])
def test_normals_are_box_and_mullers(dtype, within):
    u, v = (WORDS + 0.5) / 2**32, (WORDS[::-1] + 0.5) / 2**32
    expected = np.sqrt(-2 * np.log(u)) * np.exp(2j * np.pi * v)
    found = jax.jit(random.normals, static_argnums=1)((WORDS, WORDS[::-1]), dtype).reshape(2, -1)
    assert found[0].dtype == dtype
    np.testing.assert_allclose(found, [expected.real, expected.imag], rtol=0, atol=within)


@pytest.mark.parametrize("dof", [1, 2, 5, 96, 10**4, 10**5])
def test_chi_has_the_exact_quantiles(dof):
    z = np.linspace(-6.7, 6.7, 201)
    exact = np.where(
        z < 0, stats.chi.ppf(stats.norm.cdf(z), dof), stats.chi.isf(stats.norm.sf(z), dof)
    )
    np.testing.assert_allclose(
        jax.jit(Chi.__call__)(Chi.of([dof], float, False), z[None])[0],
        exact,
        rtol=1e-11,
        atol=1e-11,
    )


def test_chi_has_the_exact_moments_where_scipy_has_no_quantiles():
    z, weights = np.polynomial.hermite_e.hermegauss(12)
    squares, weights = (
        np.asarray(Chi.of([10**9], float)(jnp.asarray(z)[None])[0]) ** 2,
        weights / weights.sum(),
    )
    assert weights @ squares == pytest.approx(1e9, rel=1e-11)
    assert weights @ (squares - 1e9) ** 2 == pytest.approx(2e9, rel=1e-6)


def test_counters_differ_beyond_32_bits():
    counters = {
        tuple(map(int, random.counter(t, np.uint32(slot))))
        for t in (0, 1, 2**31, 2**32, 2**46)
        for slot in (0, 1, 2**15)
    }
    assert len(counters) == 15


@given(st.integers(0, 10**6), st.integers(1, 4), st.sampled_from([4, 11]))
def test_cholesky_factors_singular_matrices(seed, rank, n):
    X = np.random.default_rng(seed).normal(size=(n, rank))
    L = np.asarray(jax.jit(cholesky)(X @ X.T))
    np.testing.assert_allclose(L @ L.T, X @ X.T, atol=1e-8)
    assert not np.triu(L, 1).any()


@pytest.mark.parametrize("n", [3, 11])
def test_whitening_solves_with_the_cholesky_factor(n):
    Z = np.random.default_rng(0).normal(size=(n, 20))
    expected = np.linalg.solve(np.linalg.cholesky(Z @ Z.T), Z)
    np.testing.assert_allclose(jax.jit(whiten)(Z, Z @ Z.T), expected, atol=1e-12)


def test_many_options_are_picked_as_few_are(monkeypatch):
    chances = np.array([0, 0.2, 0, 0.3, 0.1, 0.4, 0])
    options, u = np.arange(14.0).reshape(7, 2), np.linspace(1e-9, 1, 41) ** 1.1

    def pick():
        return jax.jit(jax.vmap(lambda u: engine.pick_option(chances, u, options)))(u)

    few = pick()
    np.testing.assert_array_equal(few[0], np.searchsorted(chances.cumsum(), u))
    monkeypatch.setattr(engine, "_FEW_OPTIONS", 2)
    jax.tree.map(np.testing.assert_allclose, pick(), few)


def test_unrolling_changes_no_value():
    def function(A, v, n):
        B = jnp.where(np.tri(3, 2, dtype=bool), A.T, 0) * jnp.arange(2) + v[::2].sum()
        rows = jnp.concatenate([jnp.stack([v[0], v[2]])[None], jax.nn.relu(B)]).reshape(2, 4)
        # The last three have no rule.
        return {
            "rows": rows.sum(axis=0),
            "others": (A @ v, jnp.sort(v), v[n]),
            "whole": rows[1, 1:],
            "unstacked": jnp.unstack(A, axis=1),
            "padded": jax.lax.pad(A, v[0], [(1, 0, 1), (-1, 2, 0)]),
        }

    args = jnp.arange(6.0).reshape(2, 3) - 2, jnp.array([0.5, -1, 2]), jnp.array(1)
    found, expected = jax.jit(unroll_arrays(function))(*args), jax.jit(function)(*args)
    jax.tree.map(np.testing.assert_allclose, found, expected)


@pytest.mark.parametrize("N", [128, 157, 992, 2100])
def test_inner_products_in_lanes_are_the_plain_ones(N):
    X, Y = np.split(np.random.default_rng(0).normal(size=(5, N)), [2])
    found = jax.jit(WeightsEngine(N, np.dtype(float)).overlaps)(X, Y)
    np.testing.assert_allclose(found, X @ Y.T, rtol=1e-12)
