"""Which custom derivatives in a trace are taken on trust."""

import jax
import pytest

from jaxdrift._jax.jaxprs import PACKAGE
from jaxdrift._jax.operations import find_misleading


@pytest.mark.parametrize(
    ("folder", "is_trusted"),
    [("_averages", True), ("_learners", False), ("_optimizers", False), ("_studies", False)],
)
def test_a_false_derivative_in_a_new_part_of_the_package_is_examined(folder, is_trusted):
    function = jax.custom_jvp(eval(compile("lambda x: 2 * x", PACKAGE / folder / "new.py", "eval")))
    function.defjvps(lambda change, *_: change)
    assert bool(find_misleading(*jax.make_jaxpr(function)(1.0).eqns)) != is_trusted
