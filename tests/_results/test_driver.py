"""The driver, on made-up solves whose "solver" is a number of digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdrift._results.driver import Attempt, Review, Settings, drive

MOST_DIGITS = 6


def more_digits(attempt, solve):
    """Doubts a result that one more digit changes, as a check of a tolerance would."""
    (model, digits), result = attempt
    finer = Settings(model, digits + 1)
    second = solve(finer)
    doubts = second != result
    return Review(
        result,
        doubts,
        retry=lambda: Attempt(finer, second) if digits < MOST_DIGITS else None,
        mark=lambda result: jnp.where(doubts, jnp.nan, result),
    )


def rounded(x, **options):
    return drive(lambda s: jnp.round(x, s.solver), Settings(None, 2), [more_digits], **options)


def test_it_climbs_wherever_the_doubts_are_known_and_else_marks_them():
    values = jnp.array([0.25, 0.1234, 1 / 3])
    assert rounded(values[1]) == pytest.approx(0.1234, abs=1e-15)
    np.testing.assert_allclose(jax.vmap(rounded)(values), [0.25, 0.1234, np.nan])
    np.testing.assert_allclose(jax.jit(rounded)(values), [0.25, np.nan, np.nan])


@pytest.mark.parametrize(("transform", "first"), [(lambda f: f, 1), (jax.jit, 2), (jax.grad, 2)])
def test_only_a_plain_call_takes_the_shortcut(transform, first):
    def digits_used(x):
        return drive(solve, Settings(None, 2), [], shortcut=Settings(None, 1)) * x

    def solve(settings):
        return settings.solver

    assert transform(digits_used)(1.0) == first


def test_an_earlier_remedy_reviews_what_a_later_one_has_changed():
    def mend(failure, better):
        def remedy(attempt, solve):
            settings = Settings(None, better)
            is_failed = attempt.result == failure
            return Review(attempt.result, is_failed, lambda: Attempt(settings, solve(settings)))

        return remedy

    assert drive(lambda s: s.solver, Settings(None, 1), [mend(2, 3), mend(1, 2)]) == 3
