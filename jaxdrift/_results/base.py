"""What all results share: a model, a status, named dimensions and a short summary."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from .._base.checks import is_traced
from .._base.version import __version__
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.state import show
from .status import SolveError, Status, nan_unless

if TYPE_CHECKING:
    import xarray

# Values with the names of their last axes. Any axes before those are a batch.
Variables = dict[str, tuple[tuple[str, ...], Any]]
# The numbers of a result, by name, that are compared between two orders of quadrature.
Judged = dict[str, Any]

IF_TOO_COARSE = (
    "no quadrature that can be afforded is confirmed by a finer one. Declare jumps, kinks and "
    "steep places with kinks= or, in a model of your own, in borders(state); or name an "
    "order=, which is used as it is. With RMSprop it may instead be that the gradient has all "
    "but vanished, so that rounding decides the later curve; add noise or drift, or simulate"
)


class AbstractResult(eqx.Module):
    model: AbstractModel
    code: Int[Array, "*batch"]

    # The fields that hold the verb's findings, not its arguments. A failure makes them NaN.
    answers: ClassVar[tuple[str, ...]] = ()
    # The verb's arguments that a Dataset shows as attributes.
    noted: ClassVar[tuple[str, ...]] = ()

    __getattribute__ = object.__getattribute__  # as in `AbstractModel`

    @property
    def status(self) -> Any:
        """A `Status`, or an array of their values for a batch and under a transformation."""
        return self.code if is_traced(self.code) or self.code.ndim else Status(int(self.code))

    @property
    def ok(self) -> Any:
        return self.code == Status.ok.value

    @abc.abstractmethod
    def variables(self) -> Variables:
        """The arrays that describe the result."""

    @abc.abstractmethod
    def summary(self) -> str:
        """One line that describes a single result, outside any JAX transformation."""

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape that `vmap` or `sweep` has put in front of every array."""
        alpha = getattr(self, "alpha", None)
        return self.code.shape if alpha is None else alpha.shape[:-1]

    @property
    def lanes(self) -> int:
        """How many cells of a sweep with such results one core should compute at once."""
        return 1

    def numbers_to_confirm(self) -> Judged:
        """The numbers that a finer quadrature must leave as they are."""
        return {name: x for name, (_, x) in self.variables().items() if name in ("error", "value")}

    def fail_where(self, where: ArrayLike, status: Status) -> Self:
        """A copy with that status, and with NaN for its answers, wherever `where` is true."""
        answers = {name: getattr(self, name) for name in self.answers}
        answers = nan_unless(~jnp.asarray(where), answers, self.model)
        return with_fields(self, code=jnp.where(where, status.value, self.code), **answers)

    def as_cell(self) -> Self:
        """The result as a sweep holds it, without large arrays that are not among `variables`."""
        return self

    def storable(self) -> Self:
        """The result as a file holds it, which is without a user's code and objects."""
        return self

    def coordinates(self) -> Variables:
        alpha = getattr(self, "alpha", None)
        return {} if alpha is None else {"alpha": (("alpha",), alpha)}

    def attributes(self) -> dict[str, Any]:
        table = getattr(self, "input_table", None)
        found = {name: np.asarray(getattr(self, name)).tolist() for name in self.noted}
        return model_attributes(self.model) | found | (table.attributes() if table else {})

    def to_xarray(self) -> "xarray.Dataset":
        """The result with named dimensions, and its model and the version as attributes."""
        variables = self.variables()
        for path, value in self.model.parameters().items() if self.batch else ():
            variables[path] = index_dims(path, value.ndim - len(self.batch)), value
        batch = tuple(f"batch_{i}" for i in range(len(self.batch)))
        return dataset(variables, self.coordinates(), batch, self.attributes())

    def raise_if_failed(
        self, throw: bool, advice: Mapping[Status, str], model: AbstractModel | None = None
    ) -> Self:
        """Raises for the first failure, unless a JAX transformation is at work."""
        if not throw or is_traced(self):
            return self
        if not (failures := set(np.ravel(self.code).tolist()) - {Status.ok}):
            return self
        status = Status(min(failures))
        remedy = {Status.inaccurate: IF_TOO_COARSE, **advice}.get(status, "check the input")
        raise SolveError(
            f"{status} for {model or self.model}: {remedy}. Pass throw=False for NaN values and a "
            "status instead.",
            status,
        )

    def model_text(self) -> str:
        """The model, as the result's summary shows it."""
        return repr(self.model)

    def __repr__(self) -> str:
        name = type(self).__name__
        if is_traced(self) or not all(isinstance(x, jax.Array) for x in jax.tree.leaves(self.code)):
            return f"{name}(...)"
        if self.batch:
            good = f"{np.sum(self.ok)} of {self.code.size} ok"
            return f"{name}: a batch of shape {self.batch}, {good}\n  {self.model_text()}"
        failed = self.code.ndim == 0 and not self.ok
        return f"{name}: {self.status if failed else self.summary()}\n  {self.model_text()}"


def index_dims(path: str, count: int) -> tuple[str, ...]:
    """Names for the axes of an array among a model's fields."""
    return tuple(f"{path}_index_{axis}" if axis else f"{path}_index" for axis in range(count))


def model_attributes(model: AbstractModel) -> dict[str, Any]:
    return {"model": repr(model), "jaxdrift_version": __version__}


def dataset(
    variables: Variables,
    coordinates: Variables,
    batch: tuple[str, ...],
    attrs: Mapping[str, object],
) -> "xarray.Dataset":
    """A Dataset whose leading axes are named `batch`. A shared coordinate is stored only once."""
    import xarray

    def named(dims: tuple[str, ...], value: ArrayLike) -> tuple[tuple[str, ...], np.ndarray]:
        return (*batch[: np.ndim(value) - len(dims)], *dims), np.asarray(value)

    data = {name: named(*variable) for name, variable in variables.items()}
    coords = {}
    for name, (dims, value) in coordinates.items():
        value = np.asarray(value)
        first = value[(0,) * (value.ndim - len(dims))]
        coords[name] = (dims, first) if (value == first).all() else named(dims, value)
    result = xarray.Dataset(data, coords, attrs)
    if "status" in result:
        result["status"].attrs = {
            "flag_values": np.array(list(Status), np.int32),
            "flag_meanings": " ".join(status.name for status in Status),
        }
    return result


def error_name(table: object) -> str:
    """What a result's `error` is. On the rows that were learnt from, it may be far too hopeful."""
    return "error on the table's rows" if table else "error"


def short(value: Array | np.ndarray | float) -> str:
    return f"{float(value):.6g}" if np.ndim(value) == 0 else show(value)
