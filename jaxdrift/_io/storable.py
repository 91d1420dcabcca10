"""A `Dataset` in the terms that NetCDF has, and back.

NetCDF has no complex numbers, Python objects or stacked axes, and forbids some names. `to_storable`
replaces those and records what it did in an attribute, by which `from_storable` undoes it.
"""

import json
import re
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from .._base.names import unused_name
from .attributes import from_json, is_plain_text, pack, to_json, unpack

if TYPE_CHECKING:
    import xarray

CHANGES = "jaxdrift_changes"
# A variable's other encodings may round its numbers, or describe the file that it once came from.
_COMPRESSION = "zlib", "complevel", "shuffle", "compression", "compression_opts"


def to_storable(data: "xarray.Dataset") -> "xarray.Dataset":
    """Converts a Dataset for NetCDF. Raises for anything that would not come back unchanged."""
    import pandas

    for name in (*data.variables, *data.dims):
        if not isinstance(name, str):
            raise TypeError(f"a variable or dimension must be named by text; rename {name!r}")
    stacked = {
        dim: list(index.names)
        for dim, index in data.indexes.items()
        if isinstance(index, pandas.MultiIndex) and dim in data.dims
    }
    data = data.reset_index(list(stacked))
    objects = [name for name, x in data.variables.items() if _holds_objects(name, x)]
    variables = {
        name: _with_entries(x, lambda entry, name=name: json.dumps(to_json(entry, repr(name))))
        if name in objects
        else x.copy(deep=False)
        for name, x in data.variables.items()
    }
    for name, x in variables.items():
        x.attrs = pack(x.attrs, repr(name))
        x.encoding = {key: x.encoding[key] for key in _COMPRESSION if key in x.encoding}
    data, parts = split_complex(_with_variables(data, variables))
    names = _legal_names(data)
    changes = {"names": names, "complex": parts, "objects": objects, "stacked": stacked}
    data = data.rename(names)
    data.attrs = pack(data.attrs, "the Dataset") | {CHANGES: json.dumps(changes)}
    return data


def from_storable(data: "xarray.Dataset") -> "xarray.Dataset":
    """Undoes `to_storable`. Any name may be missing, if the file was cut down in xarray."""
    from xarray.indexes import PandasMultiIndex

    data = data.copy()
    record = data.attrs.pop(CHANGES, None)
    changes = json.loads(record) if record else {"complex": _parts_by_order(data)}
    data.attrs, present = unpack(data.attrs), {*data.variables, *data.dims}
    data = data.rename(
        {new: old for old, new in changes.get("names", {}).items() if new in present}
    )
    variables = dict(data.variables)
    for name, (real, imag) in changes["complex"].items():
        if real in variables and imag in variables:
            variables[name] = _join_complex(variables.pop(real), variables.pop(imag))
            data = data.assign_coords({name: variables[name]}) if real in data.coords else data
    for name in variables.keys() & changes.get("objects", ()):
        variables[name] = _with_entries(variables[name], lambda text: from_json(json.loads(text)))
    for x in variables.values():
        x.attrs = unpack(x.attrs)
    data = _with_variables(data, variables)
    for dim, levels in changes.get("stacked", {}).items():
        if all(level in data.coords and data[level].dims == (dim,) for level in levels):
            data = data.set_xindex(levels, PandasMultiIndex)
    return data


def split_complex(
    data: "xarray.Dataset",
) -> tuple["xarray.Dataset", dict[Hashable, tuple[str, str]]]:
    """Replaces each complex variable by NAME_real and NAME_imag, and gives the names of those.

    If a user's own variable has such a name, NAME gets further underscores.
    """
    parts = {}
    for name in [name for name, x in data.variables.items() if x.dtype.kind == "c"]:
        stem, whole = str(name), data.variables[name].to_base_variable()
        while {f"{stem}_real", f"{stem}_imag"} & {*data.variables, *data.dims}:
            stem += "_"
        parts[name] = real, imag = f"{stem}_real", f"{stem}_imag"
        coordinates = [real, imag] if name in data.coords else []
        data = data.assign({real: whole.real, imag: whole.imag}).set_coords(coordinates)
    return data.drop_vars(list(parts)), parts


def _join_complex(real: "xarray.Variable", imag: "xarray.Variable") -> "xarray.Variable":
    # With real + 1j * imag, a NaN or an infinity in one part would spoil the other.
    values = real.values.astype(np.result_type(real.dtype, np.complex64))
    values.imag = imag.transpose(*real.dims).values
    return real.copy(data=values)


def _parts_by_order(data: "xarray.Dataset") -> dict[str, tuple[str, str]]:
    """The complex variables of a file from releases 0.1.0 and 0.2.0, which kept no record.

    These releases wrote NAME_real before NAME_imag. A user's pair comes from a dict, whose keys JAX
    sorts, so there NAME_imag is the first.
    """
    names = [str(name) for name, x in data.data_vars.items() if x.dtype.kind == "f"]
    stems = [name.removesuffix("_real") for name in names if name.endswith("_real")]
    return {
        stem: (f"{stem}_real", f"{stem}_imag")
        for stem in stems
        if f"{stem}_imag" in names[names.index(f"{stem}_real") :] and stem not in data.variables
    }


def _holds_objects(name: Hashable, variable: "xarray.Variable") -> bool:
    """Whether the entries must be written as JSON. Raises for a type that cannot be written."""
    dtype = variable.dtype
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biufcMmSUO":
        raise TypeError(
            f"{name!r} cannot be saved, since it has the type {dtype}; drop it, or convert it to "
            "numbers or text"
        )
    return dtype.kind in "UO" and not all(map(is_plain_text, variable.values.flat))


def _with_entries(
    variable: "xarray.Variable", function: Callable[..., object]
) -> "xarray.Variable":
    values = np.empty(variable.shape, object)
    for index, entry in np.ndenumerate(variable.values):
        values[index] = function(entry)
    return variable.to_base_variable().copy(data=values)


def _with_variables(
    data: "xarray.Dataset", variables: Mapping[Hashable, "xarray.Variable"]
) -> "xarray.Dataset":
    """A Dataset of those variables, with the attributes and the names of coordinates of `data`."""
    coordinates = {name: x for name, x in variables.items() if name in data.coords}
    others = {name: x for name, x in variables.items() if name not in coordinates}
    return type(data)(others, coordinates, data.attrs)


def _legal_names(data: "xarray.Dataset") -> dict[str, str]:
    """A new name for each that NetCDF cannot hold."""
    names = {}
    for name in map(str, taken := dict.fromkeys([*data.variables, *data.dims])):
        # To HDF5 a slash and a lone dot are paths. Spaces separate a list of coordinates.
        spaces = r"|\s" if name in data.coords and name not in data.dims else ""
        legal = re.sub(r"[/\0\ud800-\udfff]|^\.?\Z" + spaces, "_", name)
        if legal != name:
            names[name] = unused_name(legal, {*taken, *names.values()})
    return names
