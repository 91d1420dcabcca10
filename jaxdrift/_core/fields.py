"""How a model declares its fields, and how their numbers are addressed by dotted path."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._base.checks import FINITE, Range

# Marks a module's numbers as having the range of the model's field that holds the module.
INHERITED = Range()
# The fields of every model that choose its world and its optimiser.
PARTS = "drift", "teacher_overlaps", "tasks", "optimizer", "spectrum"


class _Options(TypedDict, total=False):
    """What a declaration passes on to `equinox.field`."""

    default: object
    kw_only: bool


def static(**options: Unpack[_Options]) -> Any:
    """Declares a static field: each new value of it compiles new programs."""
    return eqx.field(static=True, **options)


class FunctionChecks(NamedTuple):
    """The checks of a field that may hold a user's function. They run whenever its code changes."""

    # scan(field's name, function, model's kinks) is the field's value, with the kinks it has now.
    scan: Callable[[str, object, tuple[float, ...] | None], object]
    # for_formulas(field's name, function) raises if the learner's `mean_step` cannot take it.
    for_formulas: Callable[..., None] | None = None


def part(checks: FunctionChecks | None = None, optional: bool = False) -> Any:
    """Declares a field that holds a name, a function, or a module with numbers of its own."""
    metadata = {"checks": checks} if checks else {}
    if optional:
        return eqx.field(default=None, kw_only=True, metadata=metadata | {"hidden": None})
    return eqx.field(metadata=metadata)


def function_checks(module: object) -> dict[str, FunctionChecks]:
    """The checks of each field that has any."""
    metadata = {name: field.metadata for name, field in declared_fields(type(module)).items()}
    return {name: x["checks"] for name, x in metadata.items() if "checks" in x}


def real(
    allowed: Range | Callable[..., Range],
    several: bool = False,
    matrix: bool = False,
    **options: Unpack[_Options],
) -> Any:
    """Declares a field that holds a number within `allowed`, a tuple of `several`, or also a
    `matrix` of any finite numbers. `allowed` is a `Range`, or gives one for the field's owner.
    """
    return eqx.field(metadata={"range": allowed, "several": several, "matrix": matrix}, **options)


def row(allowed: Range, schedules: bool = False, **options: Unpack[_Options]) -> Any:
    """Declares a field with many numbers in one array. With `schedules`, an entry may be a
    schedule, and the field is then a tuple.
    """
    metadata = {"range": allowed, "several": True, "row": True, "constant": not schedules}
    metadata |= {"hidden": options["default"]} if "default" in options else {}
    return eqx.field(metadata=metadata, **options)


def optional(
    default: object,
    allowed: Range | None = None,
    several: bool = False,
    static: bool = False,
) -> Any:
    """Declares a keyword-only field, which `repr` leaves out while it has its default."""
    metadata = {"hidden": default, **({"range": allowed, "several": several} if allowed else {})}
    return eqx.field(default=default, kw_only=True, metadata=metadata, static=static)


def part_of_a_model(default: object, allowed: Callable[..., Range] | None = None) -> Any:
    """Declares one of the `PARTS`. With `allowed` it holds a number in that range, or a matrix."""
    numbers = {"range": allowed, "matrix": True} if allowed else {}
    return eqx.field(default=default, kw_only=True, metadata={"hidden": default, **numbers})


def derived(static: bool = False) -> Any:
    """Declares a field that a verb works out anew in each call. No user sets it, and no file or
    checkpoint holds it.
    """
    return eqx.field(
        default=None, init=False, repr=False, metadata={"derived": True}, static=static
    )


def stored_fields(kind: Any) -> list[dataclasses.Field]:
    """The fields of a class or of an instance, without the `derived` ones."""
    return [field for field in dataclasses.fields(kind) if "derived" not in field.metadata]


def with_reading[T](model: T, reading: object) -> T:
    """The model with that `Reading` of its user's code (`_user_code/reading.py`), or with None."""
    unchanged = model._reading is reading  # pyright: ignore[reportAttributeAccessIssue]
    return model if unchanged else with_fields(model, _reading=reading)


@functools.cache
def declared_fields(kind: type) -> dict[str, dataclasses.Field]:
    """A class's `stored_fields` fields by name."""
    return {field.name: field for field in stored_fields(kind)}


def without_parts[T](model: T) -> T:
    """The same learner in the plain world, with plain descent."""
    return with_fields(
        model, **{name: declared_fields(type(model))[name].default for name in PARTS}
    )


def with_fields[T](module: T, **fields: object) -> T:
    """A copy with those fields replaced. No constructor runs, so nothing is checked."""
    copy = object.__new__(type(module))
    for field in dataclasses.fields(module):  # pyright: ignore[reportArgumentType]
        object.__setattr__(copy, field.name, fields.get(field.name, getattr(module, field.name)))
    return copy


def with_entry(entries: tuple[object, ...], index: str, value: object) -> tuple[Any, ...]:
    return (*entries[: int(index)], value, *entries[int(index) + 1 :])


def with_values[T](module: T, values: Mapping[str, object]) -> T:
    """`with_fields`, where a name may also be a dotted path, as "tasks.weights.0" is."""

    def changed(node: object, path: str, value: object) -> Any:
        name, _, rest = path.partition(".")
        node = tuple(node) if isinstance(node, jax.Array | np.ndarray) else node
        if isinstance(node, tuple):
            return with_entry(node, name, changed(node[int(name)], rest, value) if rest else value)
        new = changed(getattr(node, name), rest, value) if rest else value
        return with_fields(node, **{name: new})

    for path, value in values.items():
        module = changed(module, path, value)
    return module


def _name(path: jax.tree_util.KeyPath) -> str:
    held = jax.tree_util.keystr(path, simple=True, separator=".")
    return held.replace("._numbers", "").removeprefix("_numbers.")


def leaves_by_path(tree: object) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def whole_paths(tree: object) -> list[str]:
    """The path of every leaf, and of every module or tuple that holds any."""
    names = [path.split(".") for path in leaves_by_path(tree)]
    return list({".".join(name[: i + 1]): None for name in names for i in range(len(name))})


def arrays_at(tree: object, path: str) -> dict[str, Any]:
    """All the numbers that a path stands for, by the paths of their leaves."""
    leaves = leaves_by_path(tree).items()
    return {k: x for k, x in leaves if f"{k}.".startswith(f"{path}.")} or {path: read(tree, path)}


def part_at(tree: object, path: str) -> Any:
    """The number, array, tuple or module at that path.

    A loaded placeholder has lost its inner modules, so for one of those this gives `arrays_at`.
    """
    nodes = jax.tree.leaves_with_path(tree, lambda at, _: _name(at) == path, True)
    found = [node for at, node in nodes if _name(at) == path]
    return found[0] if found else (arrays := arrays_at(tree, path)).get(path, arrays)


def scalar_paths(tree: object) -> list[str]:
    """The path of every single number. An entry of a vector is "eta.values.0"."""
    return [
        f"{path}.{i}" if leaf.ndim else path
        for path, leaf in leaves_by_path(tree).items()
        if leaf.ndim < 2
        for i in range(leaf.size)
    ]


def read(tree: object, path: str) -> Any:
    leaves, (vector, _, index) = leaves_by_path(tree), path.rpartition(".")
    return leaves[path] if path in leaves else leaves[vector][..., int(index)]


def write[T](tree: T, values: Mapping[str, object]) -> T:
    """A copy with those numbers at those paths, which are neither checked nor converted."""
    if not values:
        return tree
    leaves = leaves_by_path(tree)
    for path, value in values.items():
        vector, _, index = path.rpartition(".")
        if path in leaves:
            leaves[path] = value
        else:
            leaves[vector] = jnp.asarray(leaves[vector]).at[..., int(index)].set(value)
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())


def range_at(node: object, path: str) -> Range:
    allowed: Any = FINITE
    for name in path.split("."):
        known = declared_fields(type(node)) if hasattr(node, "__dataclass_fields__") else {}
        if field := known.get(name):
            of_field, value = field.metadata.get("range", FINITE), getattr(node, field.name, None)
            if is_matrix(field, value):
                allowed = FINITE
            elif of_field is not INHERITED:
                allowed = of_field if isinstance(of_field, Range) else of_field(node)
            node = value
        elif isinstance(node, tuple | list) and name.isdigit():
            node = node[int(name)]
    return allowed


def holds_one_number(module: object, path: str, value: object) -> bool:
    """Whether the path is a field of that module which must hold a single number."""
    field = declared_fields(type(module)).get(path)
    if field is None or "range" not in field.metadata:
        return False
    return "row" not in field.metadata and not is_matrix(field, value)


def is_matrix(field: dataclasses.Field, value: object) -> bool:
    """Whether the field may hold a matrix, and the value is no single number or schedule."""
    several = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return bool(field.metadata.get("matrix")) and several
