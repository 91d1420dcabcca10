"""Which of the operations in a trace can make a jump or a kink, or give a false derivative.

The lists hold the operations whose behaviour is known. Any other is assumed to be able to jump, so
that a new operation of JAX's is examined and not trusted.
"""

from jax.extend.core import JaxprEqn

from .jaxprs import (
    CALLS,
    CUSTOM_RULES,
    JAX,
    PACKAGE,
    array_type,
    callee,
    is_real,
    operation,
    within,
)

# Smooth in their real inputs, as long as their outputs are real too.
_SMOOTH = frozenset(
    """add add_any asinh atan atanh broadcast_in_dim cholesky complex concatenate cond conj
    conv_general_dilated convert_element_type copy copy_p cos cosh cumlogsumexp cumprod cumsum
    dot_general dynamic_slice dynamic_update_slice erf erf_inv erfc exp exp2 expm1 gather imag
    integer_pow log log1p logistic mul name neg optimization_barrier pad real reduce_prod reduce_sum
    reshape rev scan scatter scatter-add select_n sin sinh slice split square squeeze stack
    stop_gradient sub tanh tile transpose unstack while""".split()  # noqa: SIM905
)
# Continuous, but their slope can jump.
_BENDING = frozenset(
    """abs acos acosh asin cbrt clamp cummax cummin max min pow reduce_max reduce_min sort
    sqrt""".split()  # noqa: SIM905
)
# Smooth but for a pole, from which x / abs(x) or atan(1 / x) makes a jump.
_POLES = "div", "rsqrt", "tan", "pow", "triangular_solve"
# JAX's functions that are smooth although the operations in them could jump. The last one is part
# of the derivative of erf.
_SMOOTH_FUNCTIONS = "softplus", "log_sigmoid", "logaddexp", "ndtr", "exp_neg_sq"
# The folders whose custom derivatives are tested. One in a learner, an optimiser, a world or a
# study is examined like a user's.
_WITH_TESTED_RULES = [
    PACKAGE / folder
    for folder in (
        "_jax",
        "_averages",
        "_core",
        "_results",
        "_theory",
        "_simulation",
        "_jobs",
        "_tuning",
    )
]
# Operations that act on each entry of their inputs separately.
_ELEMENTWISE = frozenset(
    """abs add add_any and atan atan2 clamp convert_element_type copy copy_p cos cosh div eq erf
    erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or pow rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)


def is_elementwise(equation: JaxprEqn) -> bool:
    """Whether each entry of the output comes from the same entry of each input."""
    if equation.primitive.name == "bitcast_convert_type":  # another width adds or removes an axis
        return array_type(equation.invars[0]).shape == array_type(equation.outvars[0]).shape
    return equation.primitive.name in _ELEMENTWISE


def is_smooth_function(equation: JaxprEqn) -> bool:
    """Whether an equation calls one of JAX's smooth functions, whose body need not be examined."""
    function = callee(equation)
    return function.is_in(JAX) and function.name.lstrip("_") in _SMOOTH_FUNCTIONS


def may_step(equation: JaxprEqn) -> bool:
    """Whether an equation can turn a small change of a real input into a step of its output.

    An operation on whole numbers only passes on a step that an earlier one has made. Calls and
    loops count by the operations within them.
    """
    name = operation(equation)
    if name in (*CALLS, "cond", "scan", "while") or not any(map(is_real, equation.invars)):
        return False
    if name == "sort" and len(equation.invars) > 1:  # it sorts one array by another
        return True
    is_known = name in _SMOOTH or name in _BENDING or name in _POLES
    return bool(equation.outvars) and not (is_known and all(map(is_real, equation.outvars)))


def may_jump(equation: JaxprEqn) -> bool:
    """Whether an equation can make a step, or has a pole from which others can make one."""
    has_pole = operation(equation) in _POLES or (
        operation(equation) == "integer_pow" and equation.params["y"] < 0
    )
    return has_pole or may_step(equation)


def may_bend(equation: JaxprEqn) -> bool:
    """Whether an equation can make a step or a kink."""
    return operation(equation) in _BENDING or may_step(equation)


def find_misleading(*equations: JaxprEqn) -> list[JaxprEqn]:
    """The equations, among or within these, whose derivative a user has set and may be false."""

    def is_trusted(equation: JaxprEqn) -> bool:
        is_jaxs = operation(equation) == "jit" and is_smooth_function(equation)
        return is_jaxs or callee(equation).is_in(*_WITH_TESTED_RULES)

    foreign = within(*equations, skipped=is_trusted)
    return [x for x in foreign if operation(x) in ("stop_gradient", *CUSTOM_RULES)]
