"""The verb that evaluates a function of a model over a grid."""

import contextlib
import functools
import inspect
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._checkpoints.arguments import written
from .._checkpoints.study import Study, check_checkpoint, opened
from .._checks import (
    ONLY_CHECKING,
    check_only,
    check_truth,
    checks_passed,
    choice,
    is_list,
    is_traced,
    numbers,
)
from .._fingerprint import fingerprint
from .._host import check_memory, progress_bar
from .._io.codec import encode
from .._models.base import AbstractModel, checked
from .._models.fields import scalar_paths
from .._models.functions import describe, name_of
from .._models.user_code import last_reading
from .._results.base import dataset, model_attributes
from .._results.number import with_status
from .._simulation.simulate import simulate
from .cells import Cells, Untraceable
from .grid import Block, Grid
from .plain_cells import PlainCells
from .recognition import check_plain_cells, reproduces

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
    model = checked(model)
    if not callable(fn):
        raise TypeError(
            f"fn must be a function of the model, such as jaxdrift.asymptote, got {fn!r}"
        )
    if is_traced(model, over):
        raise TypeError("sweep cannot run under jit, vmap or grad; use jax.vmap there")
    check_truth("progress", progress)
    axes = _axes(fn, model, over, keywords)
    cells = math.prod(map(len, axes.values()))
    check_memory(f"a grid of {cells:,} cells", cells * 8 * (len(axes) + 32), "use fewer values")
    partial = fn.keywords if isinstance(fn, functools.partial) else {}

    def arguments() -> dict[str, str]:
        own = {"verb": "sweep", "fn": name_of(fn), "model": model, "axes": list(axes)}
        # The function's own keywords stand under their names, unless the sweep has the same.
        others = {
            f"fn.{k}" if k in (*own, "over") else k: x for k, x in (partial | keywords).items()
        }
        return written(**own, over=axes, **others)

    check_checkpoint(checkpoint, arguments)

    # Real-valued fields share one compiled program. Each value of another axis has its own.
    real = {name: values for name, values in axes.items() if isinstance(values, np.ndarray)}
    static = {name: values for name, values in axes.items() if name not in real}
    blocks = list(_blocks(with_status(fn), model, keywords, static, real))
    call = {"fn": name_of(fn), "model": model, "keywords": partial | keywords, "over": static}
    call["axes"] = list(axes)
    attributes = model_attributes(model) | {"jaxdrift_sweep": json.dumps(encode(call))}
    checks_passed()

    def code() -> str:
        return fingerprint([(x.code(), last_reading(x.block.model).digest) for x in blocks])

    def released_digest() -> str:
        texts = [block.code() for block in blocks]
        return fingerprint(model, list(axes.items()), partial, keywords, texts)

    study = Study(arguments, code, functools.partial(reproduces, blocks, released_digest))
    grid = Grid((*map(len, static.values()), *map(len, real.values())))
    with opened(checkpoint, study) as saved, progress_bar("sweeping", cells, progress) as tick:
        check_plain_cells(blocks, saved)
        for block in blocks:
            block.fill(grid, tick, saved)

    variables, coordinates = grid.arrays()
    for name in axes.keys() & variables.keys():
        variables[f"{name}_value"] = variables.pop(name)
    result = dataset(variables, coordinates, (*static, *real), attributes)
    return result.assign_coords({name: _labels(values) for name, values in axes.items()}).transpose(
        *axes, ...
    )


def _blocks(
    fn: Any, model: AbstractModel, keywords: Any, static: Any, real: dict[str, np.ndarray]
) -> Iterator[Cells | PlainCells]:
    """One for each combination of the values of the axes that are no real fields."""
    shape, mesh = tuple(map(len, real.values())), np.meshgrid(*real.values(), indexing="ij")
    columns = {name: values.ravel() for name, values in zip(real, mesh, strict=True)}
    for index in np.ndindex(*map(len, static.values())):
        chosen = {name: static[name][i] for name, i in zip(static, index, strict=True)}
        fields = {k: v for k, v in chosen.items() if _is_field(model, k)}
        variant = checked(model.replace(**fields)).exposing(real)
        arguments = keywords | {k: v for k, v in chosen.items() if k not in fields}
        if ONLY_CHECKING.get():
            check_only(fn, variant, **arguments)
        else:
            yield _evaluator(Block(fn, variant, arguments, index, shape, columns))


def _evaluator(block: Block) -> Cells | PlainCells:
    # Processes share the cells of a block. If it is one simulation, they had better share its runs.
    if block.columns or block.verb is not simulate:
        with contextlib.suppress(Untraceable):
            return Cells(block)
    return PlainCells(block)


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
    paths = scalar_paths(model.exposing(over))
    known = [*paths, *model.__dataclass_fields__, *(p.name for p in parameters if p)]
    axes = {}
    for name, values in over.items():
        if not takes_any:
            choice("each axis of over", name, known)
        if name in keywords:
            raise ValueError(f"{name} is given twice, as an axis and as a keyword")
        if not is_list(values) or not len(values):
            raise ValueError(f"over[{name!r}] must be a list of one or more values, got {values!r}")
        if np.ma.is_masked(values):
            raise ValueError(f"over[{name!r}] must have a value in every cell, but some are masked")
        values = values if isinstance(values, list | tuple | range) else np.asarray(values)
        numeric = getattr(values, "dtype", object) != np.dtype(object)
        if name in paths and (numeric or not any(map(callable, values))):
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
