"""What all results share: a model, a status, named dimensions and a short summary."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int

from .._checks import is_traced
from .._models.base import AbstractModel
from .._models.state import show, specialization
from .._version import __version__
from .status import SolveError, Status

if TYPE_CHECKING:
    import xarray

# Values with the names of their last axes. Any axes before those are a batch.
Variables = dict[str, tuple[tuple[str, ...], Any]]


class AbstractResult(eqx.Module):
    model: AbstractModel
    code: Int[Array, "*batch"]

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
        """The gist of one concrete result, in a line."""

    def coordinates(self) -> Variables:
        return {}

    def attributes(self) -> dict[str, Any]:
        return model_attributes(self.model)

    def to_xarray(self) -> "xarray.Dataset":
        """The result with named dimensions, and its model and the version as attributes."""
        variables = self.variables()
        if self._batched():
            variables |= {path: ((), value) for path, value in self.model.parameters().items()}
        batch = tuple(f"batch_{i}" for i in range(np.ndim(self.model.eta)))
        return dataset(variables, self.coordinates(), batch, self.attributes())

    def raise_if_failed(self, throw: bool, advice: Mapping[Status, str], model: Any = None) -> Self:
        """Raises for the first failure, unless a JAX transformation is at work."""
        if throw and not is_traced(self):
            for code in np.unique(self.code):
                if status := Status(code):
                    raise SolveError(
                        f"{status} for {model or self.model}: "
                        f"{advice.get(status, 'check the input')}. "
                        "Pass throw=False for NaN values and a status instead.",
                        status,
                    )
        return self

    def _batched(self) -> bool:
        return np.ndim(self.model.eta) > 0

    def __repr__(self) -> str:
        name = type(self).__name__
        if is_traced(self) or not all(isinstance(x, jax.Array) for x in jax.tree.leaves(self.code)):
            return f"{name}(...)"
        if self._batched():
            good = f"{np.sum(self.ok)} of {self.code.size} ok"
            return f"{name}: a batch of shape {self.model.eta.shape}, {good}\n  {self.model}"
        failed = self.code.ndim == 0 and not self.ok
        return f"{name}: {self.status if failed else self.summary()}\n  {self.model}"


class AbstractOverlaps(AbstractResult):
    """A result that holds order parameters. The model's observables are attributes too."""

    error: Array
    R: Array
    Q: Array
    observables: dict[str, Array]

    @property
    def specialization(self) -> Array:
        """The mean over students of the largest R_im less the second largest."""
        return specialization(self.R)

    def overlap_variables(self, *dims: str) -> Variables:
        values = {"error": self.error, "R": self.R, "Q": self.Q}
        values |= {"specialization": self.specialization, **self.observables}
        return {k: ((*dims, *quantity_dims(self.model, k)), v) for k, v in values.items()}

    def __getattr__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self, "observables")[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None


def quantity_dims(model: AbstractModel, name: str) -> tuple[str, ...]:
    own = {"R": ("student", "teacher"), "Q": ("student", "other_student")}
    return (own | model.observable_dims).get(name, ())


def model_attributes(model: AbstractModel) -> dict[str, Any]:
    return {"model": repr(model), "jaxdrift_version": __version__}


def dataset(
    variables: Variables, coordinates: Variables, batch: tuple[str, ...], attrs: dict[str, Any]
) -> "xarray.Dataset":
    """Names the leading axes of the arrays `batch`. Coordinates that a batch shares stand once."""
    import xarray

    def named(dims: tuple[str, ...], value: Any) -> tuple[tuple[str, ...], np.ndarray]:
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


def short(value: Any) -> str:
    return f"{float(value):.6g}" if np.ndim(value) == 0 else show(value)
