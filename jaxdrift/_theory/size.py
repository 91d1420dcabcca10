"""Refuses at once a solve that is absurdly large, by a bound on its coordinates.

The bound counts only what every learner's solve must hold, so it never refuses one that would fit.
What a learner's averages add to that is known once the solve is compiled: see `_jax/program.py`.
"""

import math
from collections.abc import Sized

from .._base.checks import is_list
from .._base.host import check_memory, memory_limit
from .._core.bands import Layout
from .._core.model import AbstractModel
from .._core.state import State
from .._core.world import layout_of

# The n × n matrices of floats that a solve with the flow's Jacobian holds at least: the Jacobian,
# the products from which it is taken, and its factors.
WITH_JACOBIAN = 4
# With a typical learner's averages and the eigenvectors, it holds about this many.
_USUALLY_WITH_JACOBIAN = 12

_FLOAT = 8  # bytes
_ALWAYS_FITS = 2**26  # bytes, for which a solve need not ask the system about its memory
_MANY_BANDS = 100  # more than `Spectrum.of` and `.power_law` usually take


def check_size(verb: str, model: AbstractModel, alphas: object = (), matrices: int = 0) -> None:
    """Raises if there is no room for the model's states at `alphas`, and for that many `matrices`
    with a row and a column for each coordinate.

    This runs before the arguments' own checks, which are slow for a huge model, and leaves any
    other fault in the arguments to those checks.
    """
    if not _has_shape(model):
        return
    layout, times = layout_of(model), count_times(alphas)
    if (needed := _least_bytes(layout, times, matrices)) < _ALWAYS_FITS:
        return
    counts = {"tasks": layout.tasks, "bands": layout.bands, "times": times}
    many = {name: count for name, count in counts.items() if count > 1}
    sizes = [f"K = {layout.K:,}", f"M = {layout.M:,}", *(f"{n:,} {x}" for x, n in many.items())]
    what = f"{verb} with {', '.join(sizes)} ({count_overlaps(layout):,} overlaps)"
    check_memory(what, needed, _advice(layout, list(many), matrices))


def has_room_for_jacobian(coordinates: int) -> bool:
    """Whether a solver that needs the flow's Jacobian may be chosen for the user."""
    needed = _USUALLY_WITH_JACOBIAN * _FLOAT * coordinates**2
    return needed < _ALWAYS_FITS or needed <= memory_limit()


def count_overlaps(layout: Layout) -> int:
    """The coordinates of a `Chart` but for the extras, without the cost of building one."""
    return layout.band_count * (layout.rows * layout.frame + math.comb(layout.rows + 1, 2))


def count_times(alphas: object) -> int:
    """The length of a list of times that has not been checked yet, or 0 if it is no list."""
    return len(alphas) if is_list(alphas) and isinstance(alphas, Sized) else 0


def _least_bytes(layout: Layout, times: int, matrices: int) -> int:
    n = count_overlaps(layout)
    states, gram_matrix = (1 + times) * n, layout.tracked**2
    flags = n**2 // layout.band_count  # one for each pair of overlaps in a band: see `twins.py`
    return _FLOAT * (states + gram_matrix + matrices * n**2) + flags


def _advice(layout: Layout, many: list[str], matrices: int) -> str:
    ways = []
    if layout.bands > _MANY_BANDS:
        ways.append("gather the eigenvalues with Spectrum.of(table) or Spectrum.power_law")
    if layout.K + layout.M > 2:
        many = ["students (K) or teachers (M)", *many]
    if many:
        ways.append(f"use fewer {' or '.join(many)}")
    if layout.rows > layout.K:
        ways.append("use an optimizer that keeps no vectors of its own")
    if matrices:
        ways.append("follow the flow with integrate and its default solver, which need no Jacobian")
    return ", or ".join(ways)


def _has_shape(model: object) -> bool:
    """False for anything but a model, and for a user's model whose start gives no K and M."""
    if not isinstance(model, AbstractModel):
        return False
    is_stated = type(model).shape is not AbstractModel.shape
    return is_stated or (isinstance(start := model.start(), State) and start.R.ndim == 2)
