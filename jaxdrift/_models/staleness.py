"""JAX knows a compiled program by its functions, and not by the variables that those read."""

from typing import Any

import jax

from .._fingerprint import computation
from .contract import is_ours, stated

_SEEN: dict[Any, str] = {}


def forget_if_changed(model: Any) -> None:
    """Drops the compiled programs if a user's code in this model now computes something else."""
    parts = jax.tree.leaves(list(vars(model).values()), is_leaf=callable)
    if is_ours(model) and all(is_ours(part) for part in parts if callable(part)):
        return
    digest, structure = computation(stated, model, 0.0), jax.tree.structure(model)
    if _SEEN.setdefault(structure, digest) != digest:
        jax.clear_caches()
        _SEEN[structure] = digest
