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
    check_truth,
    choice,
    is_list,
    is_traced,
    numbers,
)
from .._core.fields import declared, given, parts_of, scalar_paths
from .._core.functions import describe, name_of
from .._core.model import AbstractModel, checked
from .._core.parts import AbstractSpectrum
from .._fingerprint import fingerprint
from .._host import check_memory, progress_bar
from .._io.codec import encode
from .._results.base import dataset, model_attributes
from .._results.number import with_status
from .._simulation.sample import sample
from .._simulation.simulate import simulate
from .._tables import TableNote, note_of
from .._user_code.reading import last_reading
from .._verbs import Prepared, verb
from .cells import Cells, Untraceable
from .grid import Block, Grid
from .plain_cells import PlainCells
from .recognition import check_plain_cells, reproduces

if TYPE_CHECKING:
    import xarray


@verb
def sweep(
    fn: Callable[..., Any],
    model: AbstractModel,
    over: Mapping[str, Any],
    *,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Prepared["xarray.Dataset"]:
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
    recorded = {name: _recorded(fn, name, x) for name, x in (partial | keywords).items()}

    def arguments() -> dict[str, str]:
        own = {"verb": "sweep", "fn": name_of(fn), "model": model, "axes": list(axes)}
        # The function's own keywords stand under their names, unless the sweep has the same.
        others = {f"fn.{k}" if k in (*own, "over") else k: x for k, x in recorded.items()}
        return written(**own, over=axes, **others)

    check_checkpoint(checkpoint, arguments)

    # Real-valued fields share one compiled program. Each value of another axis has its own.
    real = {name: values for name, values in axes.items() if isinstance(values, np.ndarray)}
    static = {name: values for name, values in axes.items() if name not in real}
    parts = list(_blocks(with_status(fn), model, keywords, static, real))
    call = {"fn": name_of(fn), "model": model, "keywords": recorded}
    call["over"] = {name: [_recorded(fn, name, x) for x in own] for name, own in static.items()}
    call["axes"] = list(axes)
    attributes = model_attributes(model) | {"jaxdrift_sweep": json.dumps(encode(call))}

    def run() -> "xarray.Dataset":
        blocks = list(map(_evaluator, parts))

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
        return result.assign_coords(
            {name: _labels(call["over"].get(name, values)) for name, values in axes.items()}
        ).transpose(*axes, ...)

    return Prepared(run, [functools.partial(x.fn, x.model, **x.arguments) for x in parts])


def _recorded(fn: Any, name: str, value: Any) -> Any:
    """A table of inputs stands as its shape and digest."""
    takes_tables = getattr(fn, "func", fn) in (simulate, sample)
    return note_of(value) if takes_tables and name == "data" and value is not None else value


def _blocks(
    fn: Any, model: AbstractModel, keywords: Any, static: Any, real: dict[str, np.ndarray]
) -> Iterator[Block]:
    """One for each combination of the values of the axes that are no real fields."""
    shape, mesh = tuple(map(len, real.values())), np.meshgrid(*real.values(), indexing="ij")
    columns = {name: values.ravel() for name, values in zip(real, mesh, strict=True)}
    for index in np.ndindex(*map(len, static.values())):
        chosen = {name: static[name][i] for name, i in zip(static, index, strict=True)}
        fields = {k: v for k, v in chosen.items() if _is_field(model, k)}
        variant = checked(model.replace(**fields)).exposing(real)
        arguments = keywords | {k: v for k, v in chosen.items() if k not in fields}
        yield Block(fn, variant, arguments, index, shape, columns)


def _evaluator(block: Block) -> Cells | PlainCells:
    # Processes share the cells of a block. If it is one simulation, they had better share its runs.
    if block.columns or block.verb is not simulate:
        with contextlib.suppress(Untraceable):
            return Cells(block)
    return PlainCells(block)


def _is_field(model: AbstractModel, path: str) -> bool:
    return path.partition(".")[0] in declared(type(model))


def _labels(values: Any) -> np.ndarray:
    """Functions, schedules and the like appear by name, and long spectra by their place."""
    if all(isinstance(x, int | float) for x in values):
        return np.asarray(values)
    labels = [str(x) if isinstance(x, str | TableNote) else describe(x) for x in values]
    for i, x in enumerate(values):
        if isinstance(x, AbstractSpectrum) and "<array" in labels[i]:
            labels[i] = f"spectrum {i + 1}, of {x.count} bands"
    return np.array(labels)


def _axes(fn: Any, model: AbstractModel, over: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(over, Mapping) or not over:
        raise TypeError(f"over must be like {{'delta': [0, 0.1]}}, got {over!r}")
    _, *parameters = list(inspect.signature(fn).parameters.values()) or [None]
    takes_any = any(p is not None and p.kind is p.VAR_KEYWORD for p in parameters)
    paths = scalar_paths(model.exposing(over))
    known = [*paths, *declared(type(model)), *(p.name for p in parameters if p)]
    parts = {name: given(model, name) for name in parts_of(type(model))}
    for name, part in parts.items():
        known += [f"{name}.{key}" for key in getattr(part, "__dataclass_fields__", ())]
    axes = {}
    for name, values in over.items():
        if not takes_any:
            choice("each axis of over", name, dict.fromkeys(known))
        if name in keywords:
            raise ValueError(f"{name} is given twice, as an axis and as a keyword")
        if not is_list(values) or not len(values):
            raise ValueError(f"over[{name!r}] must be a list of one or more values, got {values!r}")
        if np.ma.is_masked(values):
            raise ValueError(f"over[{name!r}] must have a value in every cell, but some are masked")
        values = values if isinstance(values, list | tuple | range) else np.asarray(values)
        numeric = getattr(values, "dtype", object) != np.dtype(object)
        matrices = name.partition(".")[0] in parts and np.ndim(values[0]) > 0
        if name in paths and not matrices and (numeric or not any(map(callable, values))):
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
