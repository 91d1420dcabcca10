"""A user's labels and categories, which may be of any type, as text and as JSON."""

import datetime
import enum
from collections.abc import Hashable, Sequence

import numpy as np

_LISTED = 8  # labels that a message names
_ISO_TYPES = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}


class LabelText(str):
    """What a file's variables show of a date or of bytes. Its `record` restores the label."""

    record: dict[str, str]


def python_label(label: Hashable) -> Hashable:
    """The label without NumPy's scalar types, which a file would keep only as text."""
    if isinstance(label, np.datetime64 | np.timedelta64):  # whose `item` may be an integer
        import pandas

        return pandas.Index([label])[0]
    return label.item() if isinstance(label, np.generic) else label


def plain_label(label: Hashable) -> str | int | float:
    """The label as a number or as text. An enum is its name."""
    if isinstance(label, enum.Enum):
        return label.name
    return label if isinstance(label, str | int | float) else str(label)


def storable_label(label: Hashable) -> str | int | float:
    """`plain_label`, which for a date or bytes is a `LabelText`."""
    if isinstance(label, bytes):
        record = {"label": "bytes", "text": label.hex()}
    elif isinstance(label, datetime.date | datetime.time):
        kind = next(name for name, x in _ISO_TYPES.items() if isinstance(label, x))
        is_timestamp = hasattr(label, "to_datetime64")
        record = {"label": "timestamp" if is_timestamp else kind, "text": label.isoformat()}
    else:
        return plain_label(label)
    text = LabelText(label)
    text.record = record
    return text


def restore_label(kind: str, text: str) -> Hashable:
    """The label of a `LabelText.record`."""
    if kind == "bytes":
        return bytes.fromhex(text)
    if kind == "timestamp":
        import pandas

        return pandas.Timestamp(text)
    return _ISO_TYPES[kind].fromisoformat(text)


def label_places(labels: Sequence[Hashable], found: Sequence[Hashable]) -> np.ndarray:
    """The index of each of `found` among the `labels`, or −1.

    A label that has come from a file may be the text of one that is found.
    """
    places = {plain_label(label): i for i, label in enumerate(labels)}
    places |= {label: i for i, label in enumerate(labels)}

    def place_of(label: Hashable) -> int:
        texts = () if type(label) in (bool, int, float) else (plain_label(label), str(label))
        return next((places[key] for key in (label, *texts) if key in places), -1)

    return np.array(list(map(place_of, found)), int)


def label_array(labels: Sequence[Hashable]) -> np.ndarray:
    """The labels as an array that keeps their type."""
    kinds = set(map(type, labels))
    is_plain = len(kinds) == 1 and kinds <= {bool, int, float, str, LabelText}
    return np.array(labels) if is_plain else np.fromiter(labels, object)


def list_labels(labels: Sequence[Hashable]) -> str:
    first = ", ".join(f"{x!r:.40}" for x in labels[:_LISTED])
    return f"{first}, …" if len(labels) > _LISTED else first
