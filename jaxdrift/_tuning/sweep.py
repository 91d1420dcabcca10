"""The verb that evaluates a function of a model over a grid."""

import contextlib
import functools
import inspect
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.checks import choice, is_list, is_traced, numbers, warn
from .._base.host import check_memory
from .._base.input_table import note_of
from .._base.progress import progress_bar
from .._core.configured import expose_fields
from .._core.fields import PARTS, declared_fields, scalar_paths, with_reading
from .._core.functions import name_of
from .._core.model import AbstractModel
from .._core.verbs import Prepared, verb
from .._jax.fingerprint import fingerprint
from .._jobs.arguments import Arguments, spell_out
from .._jobs.block import Block
from .._jobs.cells import Evaluator
from .._jobs.checkpoint import Checkpoint
from .._jobs.grid import axis_labels, join_pieces
from .._jobs.naming import name_arrays
from .._jobs.replay import measure_of, replay
from .._jobs.resuming import Call, FileName, check_checkpoint, open_checkpoint
from .._jobs.sample import sample
from .._jobs.simulate import simulate
from .._jobs.stream_data import recorded_argument
from .._results.base import dataset, model_attributes
from .._results.codec import encode
from .._results.number import with_status
from .._theory.size import check_size
from .._user_code.admission import admit_for_any_verb

if TYPE_CHECKING:
    import xarray

# The values of a real field are an array. Those of any other axis are a list.
type Axis = np.ndarray | list[object]

# Before a trace tells the results' size, a cell is taken to return this many numbers.
_TYPICAL_NUMBERS = 32


@verb
def sweep(
    fn: Callable[..., object],
    model: AbstractModel,
    over: Mapping[str, Iterable[object]],
    *,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **keywords: object,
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
    model = with_reading(admit_for_any_verb(model), None)
    if not callable(fn):
        raise TypeError(
            f"fn must be a function of the model, such as jaxdrift.asymptote, got {fn!r}"
        )
    if is_traced(model, over):
        raise TypeError("sweep cannot run under jit, vmap or grad; use jax.vmap there")
    axes = _check_axes(fn, model, over, keywords)
    cells = math.prod(map(len, axes.values()))
    size = cells * 8 * (len(axes) + _TYPICAL_NUMBERS)
    check_memory(f"a grid of {cells:,} cells", size, "use fewer values")
    partial = fn.keywords if isinstance(fn, functools.partial) else {}
    recorded = {name: _as_recorded(fn, name, x) for name, x in (partial | keywords).items()}

    def arguments() -> Arguments:
        common = {"verb": "sweep", "fn": name_of(fn), "model": model, "axes": list(axes)}
        # The keywords of `fn` keep their names, or get the prefix "fn." if the sweep uses the same.
        others = {f"fn.{k}" if k in (*common, "over") else k: x for k, x in recorded.items()}
        return spell_out(**common, over=axes, **others)

    if checkpoint is not None:
        check_checkpoint(checkpoint, arguments)

    # Real-valued fields share one compiled program. Any other axis needs one for each value.
    real = {name: values for name, values in axes.items() if isinstance(values, np.ndarray)}
    static = {name: values for name, values in axes.items() if isinstance(values, list)}
    blocks = list(_make_blocks(with_status(fn), model, keywords, static, real))
    for block in blocks:  # so that a huge last block is refused before the first is solved
        if block.verb not in (None, simulate, sample, replay):
            check_size(name_of(fn), block.model)
    call = {"fn": name_of(fn), "model": model, "keywords": recorded}
    call["over"] = {
        name: [_as_recorded(fn, name, x) for x in axis] for name, axis in static.items()
    }
    call["axes"] = list(axes)
    attributes = model_attributes(model) | {"jaxdrift_sweep": json.dumps(encode(call))}
    if blocks[0].verb is replay:
        attributes["measure"] = measure_of(model)

    def run() -> "xarray.Dataset":
        evaluators, pieces = list(map(Evaluator, blocks)), []
        with (
            _checkpoint_of(checkpoint, arguments, evaluators) as saved,
            progress_bar("sweeping", cells, progress) as tick,
        ):
            for number, evaluator in enumerate(evaluators):
                pieces += evaluator.evaluate(saved and saved.section(f"block {number}"), tick)

        shape = tuple(len(values) for values in (static | real).values())
        variables, coordinates = name_arrays(join_pieces(pieces, shape), axes)
        result = dataset({**variables}, {**coordinates}, (*static, *real), attributes)
        labels = {name: axis_labels(call["over"].get(name, axis)) for name, axis in axes.items()}
        return result.assign_coords(labels).transpose(*axes, ...)

    return Prepared(run, [functools.partial(x.fn, x.model, **x.arguments) for x in blocks])


@contextlib.contextmanager
def _checkpoint_of(
    path: FileName | None, arguments: Callable[[], Arguments], evaluators: list[Evaluator]
) -> Iterator[Checkpoint | None]:
    if path is None:
        yield None
        return
    # A block without a digest saves no cell, so all that the file holds is identified.
    digests = [evaluator.digest for evaluator in evaluators]
    with open_checkpoint(path, Call(arguments(), code=fingerprint(digests))) as opened:
        if opened.is_resumed and None in digests:
            warn(
                f"checkpoint {str(opened.checkpoint.path)!r} cannot tell whether fn has changed, "
                "since JAX cannot trace it or it calls back to Python. So its cells are computed "
                "anew, and only the simulations within them resume"
            )
        yield opened.checkpoint


def _as_recorded(fn: Callable[..., object], name: str, value: object) -> object:
    """An argument as it is recorded: a table of inputs is replaced by its shape and digest."""
    if (function := getattr(fn, "func", fn)) is replay:
        return recorded_argument(name, value)
    is_table = function in (simulate, sample) and name in ("data", "test") and value is not None
    return note_of(value, name) if is_table else value


def _make_blocks(
    fn: Callable[..., object],
    model: AbstractModel,
    keywords: dict[str, object],
    static: dict[str, list[object]],
    real: dict[str, np.ndarray],
) -> Iterator[Block]:
    """One block for each combination of values along the axes that are not real-valued fields."""
    size, mesh = math.prod(map(len, real.values())), np.meshgrid(*real.values(), indexing="ij")
    columns = {name: values.ravel() for name, values in zip(real, mesh, strict=True)}
    for number, values in enumerate(itertools.product(*static.values())):
        chosen = dict(zip(static, values, strict=True))
        fields = {name: x for name, x in chosen.items() if _is_field(model, name)}
        variant = expose_fields(
            with_reading(admit_for_any_verb(model.replace(**fields)), None), real
        )
        arguments = keywords | {name: x for name, x in chosen.items() if name not in fields}
        yield Block(fn, variant, arguments, columns, size, offset=number * size)


def _is_field(model: AbstractModel, path: str) -> bool:
    return path.partition(".")[0] in declared_fields(type(model))


def _check_axes(
    fn: Callable[..., object],
    model: AbstractModel,
    over: Mapping[str, Iterable[object]],
    keywords: dict[str, object],
) -> dict[str, Axis]:
    if not isinstance(over, Mapping) or not over:
        raise TypeError(f"over must be like {{'delta': [0, 0.1]}}, got {over!r}")
    parameters = list(inspect.signature(fn).parameters.values())[1:]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    real_paths = scalar_paths(expose_fields(model, over))
    known = [
        *real_paths,
        *declared_fields(type(model)),
        *(parameter.name for parameter in parameters),
    ]
    for name in PARTS:
        keys = getattr(getattr(model, name), "__dataclass_fields__", ())
        known += [f"{name}.{key}" for key in keys]
    axes = {}
    for name, values in over.items():
        if not takes_any:
            choice("each axis of over", name, dict.fromkeys(known))
        if name in keywords:
            raise ValueError(f"{name} is given twice, as an axis and as a keyword")
        axes[name] = _check_axis(model, name, values, is_real=name in real_paths)
    return axes


def _check_axis(model: AbstractModel, name: str, values: Any, is_real: bool) -> Axis:
    """The axis's values, all of which the model accepts. A real field may also take schedules."""
    if not is_list(values) or not len(values):
        raise ValueError(f"over[{name!r}] must be a list of one or more values, got {values!r}")
    if np.ma.is_masked(values):
        raise ValueError(f"over[{name!r}] must have a value in every cell, but some are masked")
    values = values if isinstance(values, list | tuple | range) else np.asarray(values)
    is_numeric = getattr(values, "dtype", object) != np.dtype(object)
    has_matrices = name.partition(".")[0] in PARTS and np.ndim(values[0]) > 0
    if is_real and not has_matrices and (is_numeric or not any(map(callable, values))):
        axis = numbers(f"over[{name!r}]", values)
        if axis.ndim > 1:
            raise ValueError(f"over[{name!r}] must be a list of numbers, got {values!r}")
        trials = axis.min(), axis.max()
    else:
        axis = [np.array(x).item() if getattr(x, "ndim", 1) == 0 else x for x in values]
        trials = axis if _is_field(model, name) else ()
    for value in trials:
        model.replace(**{name: value})
    return axis
