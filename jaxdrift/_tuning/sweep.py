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

from .._base.checks import choice, is_list, is_traced, numbers
from .._base.host import check_memory
from .._base.input_table import note_of
from .._core.configured import exposing
from .._core.fields import PARTS, declared, scalar_paths, stamped
from .._core.functions import name_of
from .._core.model import AbstractModel
from .._core.verbs import Prepared, verb
from .._jax.fingerprint import fingerprint
from .._jobs.arguments import written
from .._jobs.cells import Cells, Untraceable
from .._jobs.grid import Block, Grid, axis_labels
from .._jobs.naming import apart_from_axes
from .._jobs.numbers import LATEST
from .._jobs.plain_cells import PlainCells
from .._jobs.progress import progress_bar
from .._jobs.replay import replay
from .._jobs.resuming import Study, check_checkpoint, opened
from .._jobs.sample import sample
from .._jobs.saved_cells import outdated
from .._jobs.simulate import simulate
from .._jobs.stream_data import recorded_argument
from .._results.base import dataset, model_attributes
from .._results.codec import encode
from .._results.number import with_status
from .._theory.size import check_sizes
from .._user_code.admission import checked_for_any_verb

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
    model = stamped(checked_for_any_verb(model), None)
    if not callable(fn):
        raise TypeError(
            f"fn must be a function of the model, such as jaxdrift.asymptote, got {fn!r}"
        )
    if is_traced(model, over):
        raise TypeError("sweep cannot run under jit, vmap or grad; use jax.vmap there")
    axes = _axes(fn, model, over, keywords)
    cells = math.prod(map(len, axes.values()))
    check_memory(f"a grid of {cells:,} cells", cells * 8 * (len(axes) + 32), "use fewer values")
    partial = fn.keywords if isinstance(fn, functools.partial) else {}
    recorded = {name: _recorded(fn, name, x) for name, x in (partial | keywords).items()}

    def arguments() -> dict[str, str]:
        common = {"verb": "sweep", "fn": name_of(fn), "model": model, "axes": list(axes)}
        # The keywords of `fn` keep their names, or get the prefix "fn." if the sweep uses the same.
        others = {f"fn.{k}" if k in (*common, "over") else k: x for k, x in recorded.items()}
        return written(**common, over=axes, **others)

    check_checkpoint(checkpoint, arguments)

    # Real-valued fields share one compiled program. Any other axis needs one for each value.
    real = {name: values for name, values in axes.items() if isinstance(values, np.ndarray)}
    static = {name: values for name, values in axes.items() if name not in real}
    parts = list(_blocks(with_status(fn), model, keywords, static, real))
    check_sizes(parts)
    call = {"fn": name_of(fn), "model": model, "keywords": recorded}
    call["over"] = {name: [_recorded(fn, name, x) for x in axis] for name, axis in static.items()}
    call["axes"] = list(axes)
    attributes = model_attributes(model) | {"jaxdrift_sweep": json.dumps(encode(call))}

    def run() -> "xarray.Dataset":
        blocks = list(map(_evaluator, parts))

        def code() -> str | None:
            each = [block.code() for block in blocks]
            return None if None in each else fingerprint(each)

        study = Study(arguments, LATEST, code, functools.partial(outdated, blocks))
        grid = Grid((*map(len, static.values()), *map(len, real.values())))
        with opened(checkpoint, study) as saved, progress_bar("sweeping", cells, progress) as tick:
            for block in blocks:
                block.fill(grid, tick, saved)

        variables, coordinates = apart_from_axes(grid.arrays(), axes)
        result = dataset(variables, coordinates, (*static, *real), attributes)
        return result.assign_coords(
            {name: axis_labels(call["over"].get(name, values)) for name, values in axes.items()}
        ).transpose(*axes, ...)

    return Prepared(run, [functools.partial(x.fn, x.model, **x.arguments) for x in parts])


def _recorded(fn: Any, name: str, value: Any) -> Any:
    """An argument as it is recorded: a table of inputs is replaced by its shape and digest."""
    if (verb := getattr(fn, "func", fn)) is replay:
        return recorded_argument(name, value)
    is_table = verb in (simulate, sample) and name in ("data", "test") and value is not None
    return note_of(value, name) if is_table else value


def _blocks(
    fn: Any, model: AbstractModel, keywords: Any, static: Any, real: dict[str, np.ndarray]
) -> Iterator[Block]:
    """One block for each combination of values along the axes that are not real-valued fields."""
    shape, mesh = tuple(map(len, real.values())), np.meshgrid(*real.values(), indexing="ij")
    columns = {name: values.ravel() for name, values in zip(real, mesh, strict=True)}
    for index in np.ndindex(*map(len, static.values())):
        chosen = {name: static[name][i] for name, i in zip(static, index, strict=True)}
        fields = {k: v for k, v in chosen.items() if _is_field(model, k)}
        variant = exposing(stamped(checked_for_any_verb(model.replace(**fields)), None), real)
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


def _axes(fn: Any, model: AbstractModel, over: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(over, Mapping) or not over:
        raise TypeError(f"over must be like {{'delta': [0, 0.1]}}, got {over!r}")
    _, *parameters = list(inspect.signature(fn).parameters.values()) or [None]
    takes_any = any(p is not None and p.kind is p.VAR_KEYWORD for p in parameters)
    paths = scalar_paths(exposing(model, over))
    known = [*paths, *declared(type(model)), *(p.name for p in parameters if p)]
    parts = {name: getattr(model, name) for name in PARTS}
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
