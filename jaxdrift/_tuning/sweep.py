"""The verb that evaluates a function of a model over a grid."""

import inspect
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._checks import choice, is_traced, numbers
from .._host import check_memory, progress_bar
from .._models.base import AbstractModel, check_model
from .._results.base import dataset, model_attributes
from .._results.number import with_status
from .._results.status import Status
from .._simulation.checkpoint import check_path, fingerprint, opened
from .cells import Cells, Untraceable
from .grid import Grid, named
from .plain_cells import PlainCells

if TYPE_CHECKING:
    import xarray


def sweep(
    fn: Callable[..., Any],
    model: AbstractModel,
    over: Mapping[str, Any],
    *,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> "xarray.Dataset":
    """The fields of `fn(model)` for every combination of the values in `over`.

    `fn` is a verb or your own function, and returns a result, an array (named "value") or a dict
    of those. An axis that is no field of the model, such as N, goes to `fn` by keyword, as do
    `keywords`. A cell that fails is NaN, and `status` says why. A function that JAX cannot trace
    is called cell by cell. With `checkpoint=path` the same call resumes after Ctrl-C or a kill.

    >>> grid = sweep(jd.asymptote, jd.SCM(eta=0.5), {"delta": [0.005, 0.015], "gamma": [0, 0.001]})
    >>> grid.error.dims
    ('delta', 'gamma')
    """
    check_model(model)
    if not callable(fn):
        raise TypeError(
            f"fn must be a function of the model, such as jaxdrift.asymptote, got {fn!r}"
        )
    if is_traced(model, over):
        raise TypeError("sweep cannot run under jit, vmap or grad; use jax.vmap there")
    check_path(checkpoint)
    axes = _axes(fn, model, over, keywords)
    cells = math.prod(map(len, axes.values()))
    check_memory(f"a grid of {cells:,} cells", cells * 8 * (len(axes) + 32), "use fewer values")

    # Real-valued fields share one compiled program. Each value of another axis has its own.
    real = {name: values for name, values in axes.items() if name in model.parameters()}
    static = {name: values for name, values in axes.items() if name not in real}
    shape = tuple(map(len, real.values()))
    columns = dict(
        zip(real, (x.ravel() for x in np.meshgrid(*real.values(), indexing="ij")), strict=True)
    )
    grid, function = Grid((*map(len, static.values()), *shape)), with_status(fn)

    blocks = []
    for index in itertools.product(*(range(len(values)) for values in static.values())):
        chosen = {name: static[name][i] for name, i in zip(static, index, strict=True)}
        variant = model.replace(**{k: v for k, v in chosen.items() if k in model.settings()})
        arguments = keywords | {k: v for k, v in chosen.items() if k not in model.settings()}
        try:
            blocks.append((index, Cells(function, variant, arguments)))
        except Untraceable:
            blocks.append((index, PlainCells(function, variant, arguments, checkpoint)))

    def study() -> str:
        return fingerprint(model, list(axes.items()), [block.text() for _, block in blocks])

    with opened(checkpoint, study) as saved, progress_bar("sweeping", cells, progress) as tick:
        for index, block in blocks:
            found = block.solve(columns, tick, saved, str(index))
            if isinstance(block, Cells):
                found = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), found)
                grid.add(index, named(found, len(shape)))
                continue
            for place, cell in zip(np.ndindex(shape), found, strict=True):
                if isinstance(cell, Status):
                    grid.fail((*index, *place), cell)
                else:
                    grid.add((*index, *place), cell)

    variables, coordinates = grid.arrays()
    for name in axes.keys() & variables.keys():
        variables[f"{name}_value"] = variables.pop(name)
    result = dataset(variables, coordinates, (*static, *real), model_attributes(model))
    return result.assign_coords(
        {name: np.asarray(values) for name, values in axes.items()}
    ).transpose(*axes, ...)


def _axes(fn: Any, model: AbstractModel, over: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(over, Mapping) or not over:
        raise TypeError(f"over must be like {{'delta': [0, 0.1]}}, got {over!r}")
    _, *parameters = list(inspect.signature(fn).parameters.values()) or [None]
    takes_any = any(p is not None and p.kind is p.VAR_KEYWORD for p in parameters)
    known = [*model.parameters(), *model.settings(), *(p.name for p in parameters if p)]
    axes = {}
    for name, values in over.items():
        if not takes_any:
            choice("each axis of over", name, known)
        if name in keywords:
            raise ValueError(f"{name} is given twice, as an axis and as a keyword")
        if np.ndim(values) != 1 or not len(values):
            raise ValueError(f"over[{name!r}] must be a list of one or more values, got {values!r}")
        if name in model.parameters():
            axes[name] = numbers(f"over[{name!r}]", values)
            for value in axes[name].min(), axes[name].max():
                model.range(name).scalar(name, value)
        else:
            axes[name] = np.asarray(values).tolist()
            for value in axes[name] if name in model.settings() else ():
                model.replace(**{name: value})
    return axes
