"""An experiment file: the Python interface written as TOML."""

import functools
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._base.checks import choice
from .._base.input_table import TableNote
from .._core.model import AbstractModel
from .._core.verbs import check
from .._results import vocabulary
from .._results.number import with_status
from .labelled import FURTHER_KEYS, StreamTask, as_objective, read_stream_task, with_stream
from .text import read_text
from .values import Mistake, Reader, Table, at

_MOST_BYTES = 2**24
_MOST_CELLS = 10**7


class Experiment(NamedTuple):
    # The file's tables with the overrides, which tell one experiment from another.
    tables: Table
    model: AbstractModel
    calls: dict[str, functools.partial[Any]]
    inputs: set[Path]
    spectra: list[TableNote]
    stream: StreamTask | None  # if there is a table [replay]

    @property
    def tuner(self) -> str | None:
        """The table whose best setting is the tuned model of the stream, if there is one."""
        optimize, sweep = (self.calls.get(name) for name in ("optimize", "sweep"))
        if optimize and optimize.keywords["objective"]:
            return "optimize"
        if self.stream and sweep and sweep.keywords.get("X") is self.stream.arguments["X"]:
            return "sweep"
        return None


def read(path: Path, overrides: Sequence[str] = ()) -> Experiment:
    """The experiment, once all its verbs have accepted their arguments. Raises `Mistake`."""
    try:
        tables = _tables(path)
        for override in overrides:
            with at(f"--set {override}"):
                _override(tables, override)
        return _experiment(tables, Reader(path.parent))
    except RecursionError:
        raise Mistake(f"{path}: its values are nested too deeply") from None
    except Mistake as mistake:
        raise Mistake(f"{path}: {mistake}") from None


def _tables(path: Path) -> dict[str, Any]:
    try:
        # A comment may be in any code page. A garbled name is refused where it is looked up.
        return tomllib.loads(read_text(path, _MOST_BYTES, errors="replace"))
    except OSError as error:
        raise Mistake(error.strerror) from None
    except tomllib.TOMLDecodeError as error:
        raise Mistake(
            f"is not valid TOML: {error}. Common causes are a key that stands twice, text "
            "without straight quotes, a decimal comma, .5 for 0.5, and True for true"
        ) from None
    except ValueError as error:
        raise Mistake(error) from None


def _override(tables: dict[str, object], text: str) -> None:
    key, equals, value = (part.strip() for part in text.partition("="))
    *outer, last = key.split(".")
    if not equals or not outer:
        raise ValueError("must be like model.delta=0.1")
    node: Any = tables
    for name in outer:
        node = node[_index(node, name)] if isinstance(node, list) else node.setdefault(name, {})
        if not isinstance(node, dict | list):
            raise ValueError(f"{name} is {node!r}, which has no keys")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        parsed = value  # text, whose quotes the shell has taken
    place: Any = _index(node, last) if isinstance(node, list) else last
    node[place] = parsed


def _index(values: Sequence[object], name: str) -> int:
    return int(choice("the index", name, [str(i) for i in range(len(values))]))


def _experiment(tables: Table, reader: Reader) -> Experiment:
    verbs = vocabulary.verbs()
    for name in tables:
        with at(name):
            choice("each table", name, ["model", *verbs])
    kind, fields = reader.choose_kind("model", tables.get("model"), "kind", vocabulary.models())
    model = reader.build("model", fields, kind)
    calls, stream = {}, None
    # [replay] comes first, since [sweep] and [optimize] tune on its stream.
    for name in sorted(tables, key=lambda name: name != "replay"):
        if name == "sweep":
            calls[name] = _sweep(tables[name], model, reader, stream)
        elif name == "replay":
            keys = vocabulary.keys(verbs[name]) | FURTHER_KEYS
            arguments = reader.arguments(name, tables[name], keys)
            with at(name):
                stream = read_stream_task(arguments, model)
                calls[name] = functools.partial(verbs[name], model, **stream.arguments)
                check(calls[name])  # now, so that no other table is blamed for the stream
        elif name != "model":
            arguments = reader.arguments(name, tables[name], vocabulary.keys(verbs[name]))
            with at(name):
                arguments = _complete_arguments(name, arguments, model, stream)
            calls[name] = functools.partial(with_status(verbs[name]), model, **arguments)
    if not calls:
        raise Mistake(f"asks for nothing; add one of the tables {', '.join(verbs)}")
    for name in [name for name in calls if name != "replay"]:
        with at(name):
            check(calls[name])
    _check_checkpoints_differ(calls)
    return Experiment(tables, model, calls, reader.inputs, reader.spectra, stream)


def _complete_arguments(
    verb: str, arguments: dict[str, object], model: AbstractModel, stream: StreamTask | None
) -> Any:
    """A verb's arguments as Python takes them."""
    arguments = with_stream(verb, arguments, model)
    if verb == "optimize":
        objective = arguments.get("objective", "replay" if stream else "asymptote")
        on_stream = choice("objective", objective, ["asymptote", "replay"]) == "replay"
        arguments["objective"] = as_objective(model, stream) if on_stream else None
    return arguments


def _check_checkpoints_differ(calls: dict[str, functools.partial[object]]) -> None:
    owners: dict[Path, str] = {}
    for name, call in calls.items():
        path = call.keywords.get("checkpoint")
        if path and (owner := owners.setdefault(path.resolve(), name)) != name:
            raise Mistake(f"{name}.checkpoint: is that of {owner} too; each needs its own")


def _check_keeps_to_tuning_rows(stream: StreamTask | None, keys: set[str]) -> None:
    if stream and stream.tuning_rows and (own := keys & {"data", "rows", "epochs"}):
        raise ValueError(
            f"cannot have {min(own)} of its own, since tune_on says which rows it sees"
        )


def _sweep(
    table: object, model: AbstractModel, reader: Reader, stream: StreamTask | None
) -> functools.partial[object]:
    """The call for a [sweep] table, which may also have the keys of the verb that it sweeps."""
    sweep = vocabulary.verbs()["sweep"]
    with at("sweep"):
        if not isinstance(table, dict) or "fn" not in table:
            raise ValueError("must be a table with the key 'fn', such as fn = \"asymptote\"")
    fn_table = table["fn"] if isinstance(table["fn"], dict) else {"verb": table["fn"]}
    fn = reader.value("sweep.fn", "fn", fn_table)
    with at("sweep.fn"):
        choice("fn", fn.func.__name__, [name for name in vocabulary.verbs() if name != "sweep"])
    inner, outer = vocabulary.keys(fn.func), vocabulary.keys(sweep)
    arguments = reader.arguments("sweep", table | {"fn": 0}, dict.fromkeys(inner, False) | outer)
    cells, axes = 1, arguments["over"] if isinstance(arguments["over"], dict) else {}
    for values in axes.values():
        cells *= len(values) if hasattr(values, "__len__") else 1
    if cells > _MOST_CELLS:
        raise Mistake(f"sweep.over: may have at most {_MOST_CELLS:,} cells, got {cells:,}")
    verb, inside = fn.func.__name__, fn.keywords
    with at("sweep"):
        if verb == "replay":
            _check_keeps_to_tuning_rows(stream, {*arguments, *inside, *axes})
            inherited = stream.for_tuning() if stream else {}
            inherited = inherited | {"keep_rows": False} | with_stream(verb, inside, model)
            inherited = {k: x for k, x in inherited.items() if k not in axes}
            arguments, inside = inherited | with_stream(verb, arguments, model), {}
            if "X" not in arguments:
                raise ValueError("needs the key 'data', or a table [replay] that has it")
        elif verb == "optimize":
            objective = {k: arguments.pop(k) for k in arguments.keys() & {"objective"}}
            inside = _complete_arguments(verb, inside | objective, model, stream)
            inside = {k: x for k, x in inside.items() if x is not None}
        else:
            with_stream(verb, inside | arguments, model)
    arguments["fn"] = functools.partial(fn.func, **inside) if inside else fn.func
    return functools.partial(sweep, model=model, **arguments)
