"""Converts the JSON of formats 1 to 3 to the present format, which `kinds.py` defines.

A release up to 0.3.0 marked a file with the oldest format that could hold it, and a sweep keeps its
description while it is in memory. So each migration goes by what it finds, and not by the number
of the format. It leaves JSON of the present format as it is.
"""

type Json = bool | int | float | str | list[Json] | dict[str, Json] | None
# The JSON of one object: its "type", which is the name of its kind, and its fields.
type Record = dict[str, Json]


def migrate(data: Json) -> Json:
    """The same description in the present format."""
    if isinstance(data, list):
        return [migrate(x) for x in data]
    if not isinstance(data, dict):
        return data
    if isinstance(entries := data.get("dict"), dict):  # whose keys are a user's, even "type"
        return {"dict": {key: migrate(x) for key, x in entries.items()}}
    if "type" not in data:
        return data
    record = {name: migrate(x) for name, x in data.items()}
    for migration in _MIGRATIONS:
        record = migration(record)
    return record


def _rename_private_fields(record: Record) -> Record:
    """Formats 1 to 3 have private names, such as "_given_drift" for a model's drift."""
    renamed = {"_hidden": "hidden_overlaps", "_numbers": "numbers"}
    return {renamed.get(name, name.removeprefix("_given_")): x for name, x in record.items()}


def _rename_start(record: Record) -> Record:
    return record | {"type": "Start"} if record["type"] == "StateAt" else record


def _drop_implied_overlaps(record: Record) -> Record:
    """States of formats 2 and 3 may hold further overlaps, all of which the hidden ones imply."""
    return {name: x for name, x in record.items() if name not in ("_T", "_C", "_bands")}


def _flatten_resume(record: Record) -> Record:
    """Runs of formats 1 to 3 hold their seed, first run and carry in a record of their own."""
    if not isinstance(resume := record.get("resume"), dict):
        return record
    return resume | {name: x for name, x in record.items() if name != "resume"}


def _name_traits(record: Record) -> Record:
    """A user's learner of formats 1 to 3 has three fields in one list."""
    if record["type"] != "MissingModel" or not isinstance(traits := record.get("traits"), list):
        return record
    named = dict(zip(("exchangeable", "observable_dims", "settings"), traits, strict=True))
    return {name: x for name, x in record.items() if name != "traits"} | named


def _end_old_leaps(record: Record) -> Record:
    """Format 3 has other `tails`, so a leap that is under way cannot go on."""
    tails = record.get("tails")
    if record["type"] != "Leaps" or (isinstance(tails, dict) and "dict" in tails):
        return record
    return {"type": "Leaps", "now": record["now"]}


_MIGRATIONS = (
    _rename_private_fields,
    _rename_start,
    _drop_implied_overlaps,
    _flatten_resume,
    _name_traits,
    _end_old_leaps,
)
