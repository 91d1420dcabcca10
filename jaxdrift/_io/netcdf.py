"""Results as NetCDF files. docs/files.md describes the format."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._atomic import replacing
from .._checks import is_traced
from .._containers import in_standard_order
from .._core.model import AbstractModel
from .._results.base import AbstractResult
from .._version import __version__
from .codec import FORMAT, decode, encode, inline, least_format

if TYPE_CHECKING:
    import xarray

_INLINE = 64  # numbers


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Writes a result, or the `Dataset` of a sweep, as NetCDF that plain xarray opens.

    The file holds what is needed to repeat the run. It replaces any file at `path` atomically.

    >>> save(jd.asymptote(jd.LVQ(eta=2, delta=1)), "end.nc")
    >>> round(float(jd.load("end.nc").error), 6)
    0.356208
    """
    import xarray

    if isinstance(result, xarray.Dataset):
        data = result.copy()
    elif not isinstance(result, AbstractResult):
        raise TypeError(f"result must be what a verb or sweep returned, got {result!r}")
    elif is_traced(result):
        raise TypeError("save cannot run under jit, vmap or grad; save the result afterwards")
    else:
        data = _with_description(result)
    versions = {name: version(name) for name in ("jax", "jaxlib", "numpy", "diffrax")}
    versions |= {"jaxdrift": __version__, "python": platform.python_version()}
    data.attrs = {"jaxdrift_versions": json.dumps(versions)} | data.attrs
    descriptions = [data.attrs.get(f"jaxdrift_{kind}", "{}") for kind in ("result", "sweep")]
    data.attrs["jaxdrift_format"] = least_format(list(map(json.loads, descriptions)))
    with replacing(Path(path).expanduser()) as draft:
        without_complex(data).to_netcdf(draft, engine="h5netcdf")


def load(path: str | os.PathLike[str]) -> Any:
    """The result that `save` wrote, with its `.model`; for a sweep, its `Dataset`.

    A user's own function or learner comes back as a named placeholder that raises when called.
    """
    data = _read(path)
    return _decoded(path, data, "jaxdrift_result") if "jaxdrift_result" in data.attrs else data


def load_model(path: str | os.PathLike[str]) -> AbstractModel:
    """The model of a saved result, or the one that a saved sweep varied."""
    data = _read(path)
    if "jaxdrift_result" in data.attrs:
        return _decoded(path, data, "jaxdrift_result").model
    return _decoded(path, data, "jaxdrift_sweep")["model"]


def without_complex(data: "xarray.Dataset") -> "xarray.Dataset":
    """Neither NetCDF nor CSV has complex numbers."""
    for name in [name for name in data.data_vars if data[name].dtype.kind == "c"]:
        parts = {f"{name}_real": data[name].real, f"{name}_imag": data[name].imag}
        data = data.drop_vars([name]).assign(parts)
    return data


def _with_description(result: AbstractResult) -> "xarray.Dataset":
    data = result.to_xarray()
    public = {id(value): name for name, (_, value) in result.variables().items()}

    def store(array: Any) -> Any:
        if id(array) not in public and np.size(array) <= _INLINE and np.size(array):
            return inline(array)
        name = public.setdefault(id(array), f"jaxdrift_{len(public)}")
        if name not in data:
            data[name] = [f"{name}_{i}" for i in range(np.ndim(array))], np.asarray(array)
        return {"variable": name}

    description = json.dumps(encode(result, store), allow_nan=False)
    return data.assign_attrs(jaxdrift_result=description)


def _read(path: Any) -> "xarray.Dataset":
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
    for name in [str(name)[:-5] for name in data.data_vars if str(name).endswith("_imag")]:
        if f"{name}_real" in data:
            whole = data[f"{name}_real"].astype(complex)
            whole.values.imag = data[f"{name}_imag"].transpose(*whole.dims).values
            data = data.drop_vars([f"{name}_real", f"{name}_imag"]).assign({name: whole})
    return data


def _decoded(path: Any, data: "xarray.Dataset", attribute: str) -> Any:
    try:
        description = json.loads(data.attrs[attribute])
        model = decode(description.get("model"), lambda name: data[name].values)
        declared = getattr(model, "observable_dims", {})

        def fetch(name: str) -> np.ndarray:
            """xarray may have reordered the axes, so they go by their names."""
            last = declared.get(name) or declared.get(re.sub("_(mean|std)$", "", name), ())
            first = in_standard_order(tuple(dim for dim in data[name].dims if dim not in last))
            return data[name].transpose(*first, *last, missing_dims="ignore").values

        if isinstance(found := decode(description, fetch), AbstractResult):
            _check_unchanged(found.to_xarray(), data)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise ValueError(
            f"{path} was changed after it was saved, or is damaged ({error!r}); its numbers can "
            "still be read with xarray.open_dataset"
        ) from None
    return found


def _check_unchanged(expected: "xarray.Dataset", data: "xarray.Dataset") -> None:
    """A file that was cut down or sorted in xarray keeps a description that no longer fits it."""
    sizes = dict(expected.sizes)
    if "other_student" in sizes:
        sizes["other_student"] = sizes["student"]
    if any(data.sizes.get(dim) != size for dim, size in sizes.items()):
        raise ValueError("its dimensions have changed")
    for name in expected.coords.keys() & data.coords.keys():
        if not expected[name].variable.broadcast_equals(data[name].variable):
            raise ValueError(f"its {name} has changed")
