"""How a model declares its fields, and how their numbers are addressed by dotted path."""

import dataclasses
import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .._checks import FINITE, Range

T = TypeVar("T")

# In place of a range: the numbers are values of the model's field that holds this module.
INHERITED = Range()
# A model holds its parts under their names with this in front. See `part_of_a_model`.
_PART = "_given_"


def static(**options: Any) -> Any:
    """Declares a field whose every value has its own compiled programs."""
    return eqx.field(static=True, **options)


def part() -> Any:
    """Declares a field that holds a name, a function, or a module with numbers of its own."""
    return eqx.field()


def real(allowed: Any, several: bool = False, matrix: bool = False, **options: Any) -> Any:
    """Declares a field that holds a number within `allowed`, a tuple of `several`, or also a
    `matrix` of any finite numbers. `allowed` is a `Range`, or gives one for the field's owner.
    """
    return eqx.field(metadata={"range": allowed, "several": several, "matrix": matrix}, **options)


def row(allowed: Range, schedules: bool = False, **options: Any) -> Any:
    """Declares a field with many numbers in one array. If any of them may be and is one of the
    `schedules`, it is a tuple.
    """
    metadata = {"range": allowed, "several": True, "row": True, "constant": not schedules}
    metadata |= {"hidden": options["default"]} if options else {}
    return eqx.field(metadata=metadata, **options)


def optional(
    default: Any, allowed: Range | None = None, several: bool = False, **options: Any
) -> Any:
    """Declares a field that is given by keyword, and shown only if it is."""
    metadata = {"hidden": default, **({"range": allowed, "several": several} if allowed else {})}
    return eqx.field(default=default, kw_only=True, metadata=metadata, **options)


def part_of_a_model(default: Any, allowed: Any = None) -> Any:
    """Declares a keyword that every model takes, unless its class has its own use for the name.

    As a plain field it would change the order and the defaults of such a class's arguments. So it
    is held under another name, and `declared` and `given` translate.
    """
    numbers = {"range": allowed, "matrix": True} if allowed else {}
    metadata = {"hidden": default, "format": 2, **numbers}
    return eqx.field(default=default, kw_only=True, repr=False, metadata=metadata)


def given(model: Any, name: str) -> Any:
    """That part of a model."""
    return getattr(model, _PART + name)


@functools.cache
def declared(kind: type) -> dict[str, dataclasses.Field]:
    """A class's fields, by the names that users know."""
    own = {field.name: field for field in dataclasses.fields(kind)}
    names = {name: name.removeprefix(_PART) for name in own}
    return {
        name: own[held]
        for held, name in names.items()
        if name == held or not (name in own or hasattr(kind, name))
    }


@functools.cache
def parts_of(kind: type) -> dict[str, dataclasses.Field]:
    return {name: field for name, field in declared(kind).items() if name != field.name}


@functools.cache
def held_parts(kind: type) -> dict[str, str]:
    """The name of every part by the one that holds it, also if the class has its own use for it."""
    held = (field.name for field in dataclasses.fields(kind))
    return {name: name.removeprefix(_PART) for name in held if name.startswith(_PART)}


def without_parts(model: T) -> T:
    """The same learner in the plain world, with plain descent."""
    return with_fields(model, **{name: x.default for name, x in parts_of(type(model)).items()})


def with_fields(module: T, **fields: Any) -> T:
    """A copy with those fields as they are given: no constructor runs."""
    copy = object.__new__(type(module))
    known = declared(type(module))
    new = {known[name].name: value for name, value in fields.items()}
    for field in dataclasses.fields(module):  # pyright: ignore[reportArgumentType]
        object.__setattr__(copy, field.name, new.get(field.name, getattr(module, field.name)))
    return copy


def with_entry(entries: tuple[Any, ...], index: str, value: Any) -> tuple[Any, ...]:
    return (*entries[: int(index)], value, *entries[int(index) + 1 :])


def with_values(module: T, values: dict[str, Any]) -> T:
    """`with_fields`, where a name may also be a dotted path, as "tasks.weights.0" is."""

    def changed(node: Any, path: str, value: Any) -> Any:
        name, _, rest = path.partition(".")
        node = tuple(node) if eqx.is_array(node) else node
        if isinstance(node, tuple):
            return with_entry(node, name, changed(node[int(name)], rest, value) if rest else value)
        new = changed(getattr(node, name), rest, value) if rest else value
        return with_fields(node, **{name: new})

    for path, value in values.items():
        module = changed(module, path, value)
    return module


def _name(path: Any) -> str:
    held = jax.tree_util.keystr(path, simple=True, separator=".")
    return held.replace("._numbers", "").removeprefix(_PART)


def leaves_by_path(tree: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def whole_paths(tree: Any) -> list[str]:
    """The path of every leaf, and of every module or tuple that holds any."""
    names = [path.split(".") for path in leaves_by_path(tree)]
    return list({".".join(name[: i + 1]): None for name in names for i in range(len(name))})


def arrays_at(tree: Any, path: str) -> dict[str, Any]:
    """All the numbers that a path stands for, by their own paths."""
    leaves = leaves_by_path(tree).items()
    return {k: x for k, x in leaves if f"{k}.".startswith(f"{path}.")} or {path: read(tree, path)}


def part_at(tree: Any, path: str) -> Any:
    """The number, array, tuple or module there.

    A loaded placeholder has lost its inner modules, so for one of those this gives `arrays_at`.
    """
    nodes = jax.tree.leaves_with_path(tree, lambda at, _: _name(at) == path, True)
    found = [node for at, node in nodes if _name(at) == path]
    return found[0] if found else (own := arrays_at(tree, path)).get(path, own)


def scalar_paths(tree: Any) -> list[str]:
    """The path of every single number. An entry of a vector is "eta.values.0"."""
    return [
        f"{path}.{i}" if leaf.ndim else path
        for path, leaf in leaves_by_path(tree).items()
        if leaf.ndim < 2
        for i in range(leaf.size)
    ]


def read(tree: Any, path: str) -> Any:
    leaves, (vector, _, index) = leaves_by_path(tree), path.rpartition(".")
    return leaves[path] if path in leaves else leaves[vector][..., int(index)]


def write(tree: T, values: dict[str, Any]) -> T:
    leaves = leaves_by_path(tree)
    for path, value in values.items():
        vector, _, index = path.rpartition(".")
        if path in leaves:
            leaves[path] = value
        else:
            leaves[vector] = jnp.asarray(leaves[vector]).at[..., int(index)].set(value)
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())


def range_at(node: Any, path: str) -> Range:
    allowed: Any = FINITE
    for name in path.split("."):
        known = declared(type(node)) if hasattr(node, "__dataclass_fields__") else {}
        if field := known.get(name):
            own, value = field.metadata.get("range", FINITE), getattr(node, field.name, None)
            if is_matrix(field, value):
                allowed = FINITE
            elif own is not INHERITED:
                allowed = own if isinstance(own, Range) else own(node)
            node = value
        elif isinstance(node, tuple | list) and name.isdigit():
            node = node[int(name)]
    return allowed


def is_matrix(field: dataclasses.Field, value: Any) -> bool:
    """Whether the field may hold a matrix, and the value is no single number or schedule."""
    several = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return bool(field.metadata.get("matrix")) and several


def set_parts(model: Any, **parts: Any) -> None:
    """For a constructor. It leaves a subclass's own field of the same name alone."""
    for name, value in parts.items():
        if name in parts_of(type(model)):
            setattr(model, _PART + name, value)
        elif value != given(model, name):
            raise TypeError(f"{type(model).__name__} has its own use for the name {name!r}")
