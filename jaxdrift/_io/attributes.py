"""Attributes that NetCDF would refuse or change, such as True, None and dicts, kept as JSON."""

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

_RECORD = "jaxdrift_attributes"
# xarray takes these for instructions, and would for example multiply by a scale_factor on reading.
_INSTRUCTIONS = "scale_factor", "add_offset", "missing_value", "coordinates", "dtype", "calendar"
_TIME_UNITS = re.compile(r".*since.*|days|hours|minutes|(milli|micro|nano)?seconds", re.DOTALL)
_HDF5_NAMES = "CLASS", "DIMENSION_LIST", "DIMENSION_LABELS", "NAME", "REFERENCE_LIST"


def pack(attributes: Mapping[Hashable, object], owner: str) -> dict[str, Any]:
    """The attributes that NetCDF can hold, and one more that records the others."""
    plain, record = {}, {}
    for name, value in attributes.items():
        if not isinstance(name, str):
            raise TypeError(f"the attributes of {owner} must be named by text, got {name!r}")
        if fits := _fits(name, value):
            plain[name] = value
        # NetCDF holds a list too, but gives it back as an array.
        if not fits or isinstance(value, list | tuple):
            record[name] = to_json(value, f"the attribute {name!r} of {owner}")
    return plain | ({_RECORD: json.dumps(record)} if record else {})


def unpack(attributes: Mapping[Hashable, object]) -> dict[Hashable, object]:
    """The attributes that `pack` was given."""
    plain = dict(attributes)
    record = json.loads(str(plain.pop(_RECORD, "{}")))
    return plain | {name: from_json(value) for name, value in record.items()}


def is_plain_text(value: object) -> bool:
    """Whether the value is text that HDF5 can hold: valid Unicode without a null character."""
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def _fits(name: str, value: object) -> bool:
    """Whether NetCDF and xarray leave the attribute's value alone."""
    reserved = name in (*_INSTRUCTIONS, *_HDF5_NAMES, _RECORD) or name.startswith("_")
    if reserved or not name or "/" in name or not is_plain_text(name):
        return False
    if isinstance(value, np.ndarray):  # one of a single entry would come back as a number
        return value.ndim == 1 and value.size > 1 and value.dtype.kind in "iuf"
    if name == "units" and _TIME_UNITS.fullmatch(str(value)):
        return False
    entries = value if isinstance(value, list | tuple) else [value]
    # HDF5 refuses subclasses of str, such as NumPy's.
    is_text = all(type(x) is str and is_plain_text(x) for x in entries)
    return bool(entries) and (is_text or all(map(_is_real, entries)))


def _is_real(value: object) -> bool:
    return isinstance(value, int | float | np.number) and np.asarray(value).dtype.kind in "iuf"


def to_json(value: object, what: str) -> Any:
    """A value that `json` can write, tagged with the type where JSON has none for it."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in "biufcUMm":
        array = np.asarray(value)
        entries = array.astype(np.int64) if array.dtype.kind in "Mm" else array
        entries = entries.astype(str) if array.dtype.kind in "fc" else entries
        return {"array": [entries.ravel().tolist(), array.dtype.str, array.shape]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [to_json(x, what) for x in value]
    if isinstance(value, tuple):
        return {"tuple": to_json(list(value), what)}
    if isinstance(value, dict):
        return {"dict": to_json([list(item) for item in value.items()], what)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, bytes):
        return {"bytes": list(value)}
    raise TypeError(
        f"{what} cannot be saved, since it holds {value!r:.100} of type {type(value).__name__}; "
        "drop it, or convert it to numbers or text"
    )


def from_json(data: Any) -> Any:
    """The value that `to_json` was given."""
    if isinstance(data, list):
        return [from_json(x) for x in data]
    if not isinstance(data, dict):
        return data
    ((tag, parts),) = data.items()
    if tag == "array":
        entries, dtype, shape = parts
        return np.array(entries, dtype).reshape(shape)[()]
    if tag == "complex":
        return complex(*parts)
    return {"tuple": tuple, "dict": dict, "bytes": bytes}[tag](from_json(parts))
