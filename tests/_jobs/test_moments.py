"""Moments are those of the runs, also where the error is a quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear

import jaxdrift as jd
from jaxdrift._jobs.collectors import pick_witnesses
from jaxdrift._simulation.segments import Records


class Waves(Linear):
    """The default order averages its loss well only while the student is near the teacher."""

    def loss(self, example, state, alpha=0):
        return 1 + jnp.cos(25 * (example.b[0] - example.h[0]))


def test_the_witnesses_of_tiles_give_those_of_all_runs():
    rng = np.random.default_rng(0)
    error, R, Q = rng.random((5, 40)), rng.random((5, 40, 2, 1)), rng.random((5, 40, 2, 2))
    error[3:, 7], Q[3:, 7] = np.nan, np.nan
    records = Records(error, R, Q, {}, {})
    tiles = [jax.tree.map(lambda x, i=i: x[:, i : i + 8], records) for i in range(0, 40, 8)]
    joined = jax.tree.map(lambda *x: np.hstack(x), *(pick_witnesses(tile, np) for tile in tiles))
    runs = [[0] * 5, np.nanargmax(Q[..., 0, 0] + Q[..., 1, 1], 1), np.nanargmin(error, 1)]
    np.testing.assert_array_equal(pick_witnesses(joined, np).R, R[range(5), runs].swapaxes(0, 1))


@pytest.mark.slow
def test_the_quadrature_is_checked_on_real_runs_and_not_at_their_mean(tmp_path):
    # One run, in a late tile, is far from the teacher, and the mean of the states is near it.
    R, Q = np.ones((2, 300, 1, 1))
    R[200], Q[200] = 0.2, 1.1

    def simulate(eta=1e-3, **options):
        return jd.simulate(Waves(eta), [0.1], N=20, start=jd.State(R, Q), **options)

    runs = simulate()
    exact = 1 + np.exp(-(25**2) * (1 - 2 * runs.R[..., 0, 0] + runs.Q[..., 0, 0]) / 2)
    for _ in "new", "resumed":
        moments = simulate(keep_runs=False, checkpoint=tmp_path / "file")
        np.testing.assert_allclose(moments.mean.error, exact.mean(axis=0), rtol=1e-6)
        np.testing.assert_allclose(moments.std.error, exact.std(axis=0, ddof=1), rtol=1e-4)

    # Under `jit` the order cannot rise.
    compiled = jax.jit(lambda eta: simulate(eta, keep_runs=False))(1e-3)
    assert compiled.status == jd.Status.inaccurate
    assert np.isnan(compiled.mean.error).all()
