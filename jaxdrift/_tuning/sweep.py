"""The verb that evaluates a function of a model over a grid."""

import contextlib
import functools
import inspect
import itertools
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._checks import ONLY_CHECKING, check_only, checks_passed, choice, is_traced, numbers
from .._fingerprint import fingerprint
from .._host import check_memory, progress_bar
from .._io.codec import encode
from .._models.base import AbstractModel, check_model
from .._models.functions import describe, name_of
from .._results.base import AbstractResult, dataset, model_attributes
from .._results.number import with_status
from .._results.status import Status
from .._simulation.checkpoint import another_study, check_path, opened
from .._simulation.simulate import simulate
from .cells import Cells, Untraceable
from .grid import Grid, named
from .plain_cells import PlainCells, is_unchanged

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
    real = {name: values for name, values in axes.items() if isinstance(values, np.ndarray)}
    static = {name: values for name, values in axes.items() if name not in real}
    shape = tuple(map(len, real.values()))
    columns = dict(
        zip(real, (x.ravel() for x in np.meshgrid(*real.values(), indexing="ij")), strict=True)
    )
    grid, function = Grid((*map(len, static.values()), *shape)), with_status(fn)

    blocks = []
    for index in itertools.product(*(range(len(values)) for values in static.values())):
        chosen = {name: static[name][i] for name, i in zip(static, index, strict=True)}
        fields = {k: v for k, v in chosen.items() if _is_field(model, k)}
        variant = model.replace(**fields).exposing(real)
        arguments = keywords | {k: v for k, v in chosen.items() if k not in fields}
        if ONLY_CHECKING.get():
            check_only(function, variant, **arguments)
            continue
        blocks.append((index, _block(function, variant, arguments, bool(real))))
    partial = fn.keywords if isinstance(fn, functools.partial) else {}
    call = {"fn": name_of(fn), "model": model, "keywords": partial | keywords, "over": static}
    call["axes"] = list(axes)
    attributes = model_attributes(model) | {"jaxdrift_sweep": json.dumps(encode(call))}
    checks_passed()

    def study() -> str:
        return fingerprint(
            model, list(axes.items()), partial, keywords, [block.text() for _, block in blocks]
        )

    with opened(checkpoint, study) as saved, progress_bar("sweeping", cells, progress) as tick:
        plain = {str(index): block for index, block in blocks if isinstance(block, PlainCells)}
        if not is_unchanged(plain, columns, saved):
            raise another_study(checkpoint)
        for index, block in blocks:
            found = block.solve(columns, tick, saved, str(index))
            if isinstance(block, Cells):
                found = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), found)
                grid.add(index, named(found, len(shape)))
                for part in jax.tree.leaves(found, is_leaf=lambda x: isinstance(x, AbstractResult)):
                    if isinstance(part, AbstractResult):
                        part.check_quadrature()
                continue
            for place, cell in zip(np.ndindex(shape), found, strict=True):
                if isinstance(cell, Status):
                    grid.fail((*index, *place), cell)
                else:
                    grid.add((*index, *place), cell)

    variables, coordinates = grid.arrays()
    for name in axes.keys() & variables.keys():
        variables[f"{name}_value"] = variables.pop(name)
    result = dataset(variables, coordinates, (*static, *real), attributes)
    return result.assign_coords({name: _labels(values) for name, values in axes.items()}).transpose(
        *axes, ...
    )


def _block(fn: Any, model: AbstractModel, arguments: Any, varies: bool) -> Cells | PlainCells:
    # A simulation that is a block of its own is faster outside a trace, and hears Ctrl-C.
    if varies or getattr(fn, "func", fn) is not simulate:
        with contextlib.suppress(Untraceable):
            return Cells(fn, model, arguments)
    return PlainCells(fn, model, arguments)


def _is_field(model: AbstractModel, path: str) -> bool:
    return path.partition(".")[0] in model.__dataclass_fields__


def _labels(values: Any) -> np.ndarray:
    """Functions, schedules and the like appear by name."""
    if all(isinstance(x, int | float) for x in values):
        return np.asarray(values)
    return np.array([x if isinstance(x, str) else describe(x) for x in values])


def _axes(fn: Any, model: AbstractModel, over: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(over, Mapping) or not over:
        raise TypeError(f"over must be like {{'delta': [0, 0.1]}}, got {over!r}")
    _, *parameters = list(inspect.signature(fn).parameters.values()) or [None]
    takes_any = any(p is not None and p.kind is p.VAR_KEYWORD for p in parameters)
    paths = model.exposing(over).paths()
    known = [*paths, *model.__dataclass_fields__, *(p.name for p in parameters if p)]
    axes = {}
    for name, values in over.items():
        if not takes_any:
            choice("each axis of over", name, known)
        if name in keywords:
            raise ValueError(f"{name} is given twice, as an axis and as a keyword")
        listed = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) == 1
        if not listed or not len(values):
            raise ValueError(f"over[{name!r}] must be a list of one or more values, got {values!r}")
        values = values if isinstance(values, list | tuple | range) else np.asarray(values)
        if name in paths and (isinstance(values, np.ndarray) or not any(map(callable, values))):
            axes[name] = numbers(f"over[{name!r}]", values)
            if axes[name].ndim > 1:
                raise ValueError(f"over[{name!r}] must be a list of numbers, got {values!r}")
            trials = axes[name].min(), axes[name].max()
        else:
            axes[name] = [np.array(x).item() if getattr(x, "ndim", 1) == 0 else x for x in values]
            trials = axes[name] if _is_field(model, name) else ()
        for value in trials:
            model.replace(**{name: value})
    return axes
