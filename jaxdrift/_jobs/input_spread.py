"""How far the inputs of a replay are from white, which `fit` compares with a model's spectrum."""

import numpy as np
from jaxtyping import Array, Float

from .._base.checks import array_module
from .._base.stream_table import StreamTable
from .._core.scaling import Scaling
from .stream_data import Data, as_array

# So many rows are compared in pairs. That takes a small part of a replay's time, and gives the
# spread to within 1% from 8,192 rows on.
_ROWS_FOR_EACH_SAMPLED, _FEWEST, _MOST = 32, 32, 256


def estimate_input_spread(data: Data, statistics: Scaling | None) -> Float[Array, "2"] | None:
    """N tr(C²)/tr(C)² and its standard error, for the second moments C of the learner's inputs.

    It is 1 for white inputs, and grows with unequal variances and with correlations alike. Two
    different rows have ⟨(ξ·ξ')²⟩ = tr(C²), so no matrix of N × N is needed.
    """
    inputs, encoding = data.rows.inputs, data.encoding
    if len(inputs) < _FEWEST or encoding.has_indicators or any(encoding.gaps) or not statistics:
        return None
    count = int(np.clip(len(inputs) // _ROWS_FOR_EACH_SAMPLED, _FEWEST, _MOST))
    chosen = np.linspace(0, len(inputs) - 1, count).astype(int)
    X = as_array(inputs.take(chosen)) if isinstance(inputs, StreamTable) else inputs[chosen]
    xp = array_module(X, statistics)
    rows, first, total, squares = (xp.asarray(x) for x in statistics[:4])
    with np.errstate(all="ignore"):  # inputs that overflow, or are all constant, give NaN
        if encoding.scale:
            X = (X - first - total / rows) / xp.sqrt(xp.where(squares > 0, squares / rows, np.inf))
        products = X @ X.T
        lengths = products.diagonal()
        with_others = ((products * (1 - np.eye(count))) ** 2).sum(axis=1) / (count - 1)
        spread = encoding.N * with_others.mean() / lengths.mean() ** 2
        # Each row's effect on the logarithm of the estimate, to first order.
        effects = 2 * (with_others / with_others.mean() - lengths / lengths.mean())
        return xp.stack([spread, spread * effects.std() / np.sqrt(count)])
