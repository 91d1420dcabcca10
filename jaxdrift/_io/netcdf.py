"""Results as NetCDF files. docs/appendix/files.md describes the format."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.atomic import replace_atomically
from .._base.checks import is_traced
from .._base.containers import in_standard_order
from .._base.version import __version__
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._results.base import AbstractResult
from .._results.codec import Numbers, decode, encode, inline
from .._results.kinds import FORMAT
from .._results.migrations import Json, migrate
from .._results.placeholders import restore_code
from .storable import CHANGES, from_storable, to_storable

if TYPE_CHECKING:
    import xarray

_INLINE = 64  # a private array of up to this many numbers is written into the JSON description


def save(result: "AbstractResult | xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Writes a result, or the `Dataset` of a sweep, as NetCDF that plain xarray opens.

    The file holds what is needed to repeat the run. It replaces any file at `path` atomically.

    >>> save(jd.asymptote(jd.LVQ(eta=2, delta=1)), "end.nc")
    >>> round(float(jd.load("end.nc").error), 6)
    0.356208
    """
    import xarray

    if isinstance(result, xarray.Dataset):
        # A file that plain xarray has opened is still in the form in which it was stored.
        is_stored = CHANGES in result.attrs or "jaxdrift_result" in result.attrs
        data = from_storable(result) if is_stored else result.copy()
    elif not isinstance(result, AbstractResult):
        raise TypeError(
            f"result must be what a verb or sweep returned, got a {type(result).__name__}; "
            "a sweep keeps some of its quantities as grid[[name, ...]]"
        )
    elif is_traced(result):
        raise TypeError("save cannot run under jit, vmap or grad; save the result afterwards")
    else:
        data = _with_description(result.storable())
    versions = {name: version(name) for name in ("jax", "jaxlib", "numpy", "diffrax")}
    versions |= {"jaxdrift": __version__, "python": platform.python_version()}
    data.attrs = {"jaxdrift_versions": json.dumps(versions)} | data.attrs
    # A Dataset may come from a file of an earlier format.
    for name in data.attrs.keys() & {"jaxdrift_result", "jaxdrift_sweep"}:
        data.attrs[name] = json.dumps(migrate(json.loads(data.attrs[name])))
    data.attrs["jaxdrift_format"] = FORMAT
    data = to_storable(data)
    with replace_atomically(Path(path).expanduser()) as draft:
        _write(data, draft)


def load(path: str | os.PathLike[str], model: AbstractModel | type | None = None) -> Any:
    """The result that `save` wrote, with its `.model`; for a sweep, its `Dataset`.

    A user's own function or learner comes back as a named placeholder that raises when called,
    unless `model` supplies that code. The result's model then has the saved numbers.

    >>> jd.save(jd.integrate(jd.LVQ(eta=1, delta=0.1), [1, 10]), "curve.nc")
    >>> load("curve.nc").alpha.tolist()
    [1.0, 10.0]
    """
    data = _read(path)
    if "jaxdrift_result" not in data.attrs:
        if model is not None:
            raise ValueError(f"model is for a single result, and {path} holds a Dataset")
        return data
    result = _decode(path, data, "jaxdrift_result")
    return result if model is None else with_fields(result, model=restore_code(result.model, model))


def load_model(path: str | os.PathLike[str]) -> AbstractModel:
    """The model of a saved result or sweep.

    Of a sweep it is the model that was varied, with the value of each axis of which only one is
    left: after `save(grid.sel(eta=0.5), path)` its eta is 0.5.

    >>> jd.save(jd.asymptote(jd.LVQ(eta=1, delta=0.1)), "end.nc")
    >>> float(load_model("end.nc").delta)
    0.1
    """
    from .selection import selected_model

    data = _read(path)
    if "jaxdrift_result" in data.attrs:
        return _decode(path, data, "jaxdrift_result").model
    if "jaxdrift_sweep" not in data.attrs:
        raise ValueError(
            f"{path} holds no model: its Dataset came from to_xarray, or lost its attributes in a "
            "computation. Save the result itself, or a sweep or a selection from one"
        )
    sweep = _decode(path, data, "jaxdrift_sweep")
    try:
        return selected_model(sweep, data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} does not determine a model: {error}") from None


def _write(data: "xarray.Dataset", path: Path) -> None:
    """Writes the file. On failure the variables are tried one by one, to name the cause."""

    def refusal(part: "xarray.Dataset") -> Exception | None:
        try:
            part.to_netcdf(path, engine="h5netcdf")
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
            return error
        return None

    if error := refusal(data):
        parts = ((name, type(data)({name: x})) for name, x in data.variables.items())
        culprit = next((repr(name) for name, part in parts if refusal(part)), "the Dataset")
        raise ValueError(f"{culprit} cannot be saved as NetCDF ({error})") from error


def _with_description(result: AbstractResult) -> "xarray.Dataset":
    data = result.to_xarray()
    public = {id(value): name for name, (_, value) in result.variables().items()}

    def store(array: Numbers) -> Json:
        if id(array) not in public and np.size(array) <= _INLINE and np.size(array):
            return inline(array)
        name = public.setdefault(id(array), f"jaxdrift_{len(public)}")
        if name not in data:
            data[name] = [f"{name}_{i}" for i in range(np.ndim(array))], np.asarray(array)
        return {"variable": name}

    description = json.dumps(encode(result, store), allow_nan=False)
    return data.assign_attrs(jaxdrift_result=description)


def _read(path: str | os.PathLike[str]) -> "xarray.Dataset":
    import xarray

    file = Path(path).expanduser()
    file.open("rb").close()  # the system's own error names a missing or forbidden file best
    try:
        data = xarray.load_dataset(file, engine="h5netcdf")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is no NetCDF-4 file, or is damaged: {error}") from None
    found = data.attrs.get("jaxdrift_format")
    if not isinstance(found, int | np.integer):
        raise ValueError(f"{path} was not written by jaxdrift.save: it has no jaxdrift_format")
    if found > FORMAT:
        raise ValueError(
            f"{path} has format {found}, and jaxdrift {__version__} reads formats up to {FORMAT}; "
            "upgrade jaxdrift"
        )
    try:
        return from_storable(data)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damage_error(path, error) from None


def _damage_error(path: str | os.PathLike[str], error: Exception) -> ValueError:
    return ValueError(
        f"{path} was changed after it was saved, or is damaged ({error!r}); its numbers can "
        "still be read with xarray.open_dataset"
    )


def _decode(path: str | os.PathLike[str], data: "xarray.Dataset", attribute: str) -> Any:
    try:
        description = migrate(json.loads(data.attrs[attribute]))
        model = description.get("model") if isinstance(description, dict) else None
        model = decode(model, lambda name: data[name].values)
        declared = getattr(model, "observable_dims", {})

        def fetch(name: str) -> np.ndarray:
            """A variable's values in the standard order of axes, which xarray may have changed."""
            last = declared.get(name) or declared.get(re.sub("_(mean|std)$", "", name), ())
            first = in_standard_order(tuple(dim for dim in data[name].dims if dim not in last))
            return data[name].transpose(*first, *last, missing_dims="ignore").values

        if isinstance(found := decode(description, fetch), AbstractResult):
            _check_unchanged(found, data)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise _damage_error(path, error) from None
    return found


def _check_unchanged(result: AbstractResult, data: "xarray.Dataset") -> None:
    """Raises if the file was cut down or sorted in xarray, so its description no longer fits."""
    expected = result.to_xarray()
    sizes = dict(expected.sizes)
    if "other_student" in sizes:
        sizes["other_student"] = sizes["student"]
    if any(data.sizes.get(dim) != size for dim, size in sizes.items()):
        raise ValueError("its dimensions have changed")
    # A batch has no coordinates, and the fields of its models show the order of its members.
    fields = result.model.parameters() if result.batch else ()
    for name in data.variables.keys() & {*expected.coords, *fields}:
        if not expected[name].variable.broadcast_equals(data[name].variable):
            raise ValueError(f"its {name} has changed")
