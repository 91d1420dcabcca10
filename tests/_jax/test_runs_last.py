"""`map_over_runs` beside its plain twin, `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdrift._jax.runs_last import map_over_runs


def with_every_rule(shared, A, v, n):
    B = jnp.where(np.tri(3, 2, dtype=bool), A.T, shared[0]) * jnp.arange(2) + v[::2].sum()
    rows = jnp.concatenate([jnp.stack([v[0], shared[1]])[None], jax.nn.softplus(B)]).reshape(2, 4)
    kept, same = jax.lax.optimization_barrier((rows, shared))
    return {
        "reduced": (kept.sum(axis=0), kept.max(axis=1), jnp.argmax(v), (v > 0).any()),
        "parts": (*jnp.split(v[::-1], [1]), *jnp.unstack(A, axis=1), jnp.squeeze(A[:1], 0)),
        "padded": [jax.lax.pad(A, x, [(1, 0, 1), (-1, 2, 0)]) for x in (0.5, v[0])],
        "transposed while reshaped": jax.lax.reshape(A, (6,), (1, 0)),
        "the same for all": 2 * same,
        "without a rule": (A @ v, jnp.sort(v), v[n], jnp.cumsum(v)),
        "with a further axis": jax.lax.bitcast_convert_type(A, np.uint8),
    }


@pytest.mark.parametrize("runs", [1, 3])  # 3 is also the length of other axes
def test_values_and_derivatives_are_those_of_vmap(runs):
    rng = np.random.default_rng(runs)
    shared, A, v = (rng.normal(size=shape) for shape in (2, (2, 3, runs), (3, runs)))

    def results(mapped):
        def squares(*reals):
            found = mapped(*reals, np.arange(runs))
            return sum(jnp.sum(x**2) for x in jax.tree.leaves(found)), found

        return jax.jit(jax.grad(squares, (0, 1, 2), has_aux=True))(shared, A, v)

    jax.tree.map(
        lambda found, expected: np.testing.assert_allclose(found, expected, 1e-12, strict=True),
        results(map_over_runs(with_every_rule, shared=1)),
        results(jax.vmap(with_every_rule, (None, -1, -1, -1), -1)),
    )
