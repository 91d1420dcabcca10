"""The search for jumps along a line, on functions whose jumps are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdrift._user_code.kinks import jumps
from jaxdrift._user_code.scanner import find_jumps


@pytest.mark.parametrize(("most", "total"), [(2, 2), (5, 3)])
def test_jumps_come_in_order_with_their_heights_up_to_the_limit(most, total):
    found = find_jumps(
        lambda x: jnp.floor(x) ** 2,
        jnp.floor,
        (0.5, 3.5),
        most=most,
        margin=lambda _: 1e-9,
        height=lambda sides: sides[1] - sides[0],
    )
    assert found.total == total
    assert found.places.tolist() == [1, 2, 3, 0, 0][:most]
    assert found.heights.tolist() == [1, 3, 5, 0, 0][:most]


def step_in_a_callback(x):
    return jax.pure_callback(lambda x: 1.0 * (np.asarray(x) > 0.7), x, x, vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("function", "places"),
    [
        (lambda x: 1.0 * (abs(x - 1) < 1e-6), [0.999999, 1.000001]),  # too narrow for the grid
        (step_in_a_callback, [0.7]),  # in no branch
        (lambda x: jnp.clip(1000 * (x - 1), -1, 1), []),
    ],
)
def test_a_jump_is_found_by_its_branch_or_by_its_values_and_a_ramp_is_none(function, places):
    assert jumps(function, lambda function, x: jax.vmap(function)(x)) == places
