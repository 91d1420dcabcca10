"""The table of what a saved result can hold, and of the names that files use for it.

The quoted names of kinds and fields are the file format. The classes and attributes behind them
are free to change: after a change, edit the entry so that the quoted names stay. To change a name
in the files, raise `FORMAT` and convert the old name in `migrations.py`. A new field of an old
kind needs a default, which is what older files get.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import numpy as np

from .. import schedules
from .._base.encoding import Encoding
from .._base.input_table import TableNote
from .._core.bands import Bands, Layout, Shares, Tracked
from .._core.fields import stored_fields
from .._core.model import AbstractModel
from .._core.scaling import Scaling
from .._core.state import Hidden, RandomStart, Start, State
from .._core.timeline import Switch
from . import vocabulary
from .bookmark import Bookmark, EachRow, Learnt
from .branch_points import Bifurcation, Branch, Branches
from .carries import BandFactors, Leaps, Overlaps, Weights
from .curve import Curve
from .final_motion import Attractor
from .fitted import Fit
from .fixed_point import FixedPoint, Modes
from .moments import Moments, Statistic
from .number import Number
from .optimum import History, Optimum, Search
from .placeholders import MissingFunction, MissingModel
from .replayed import Replay, name_measure
from .runs import Paused, Runs, Stream
from .schedule_optimum import ScheduleOptimum
from .spread import Fluctuations

FORMAT = 4

type Attributes = dict[str, object]


def assemble[T](cls: type[T], attributes: Attributes) -> T:
    """Makes an instance with these attributes. The others get their defaults.

    No constructor of a module runs: a batch of models, or that of a failed optimum, would not
    pass it.
    """
    if not dataclasses.is_dataclass(cls):
        return cls(**attributes)
    module = object.__new__(cls)
    for field in dataclasses.fields(cls):
        has_default = field.default is not dataclasses.MISSING
        value = attributes.get(field.name, field.default) if has_default else attributes[field.name]
        object.__setattr__(module, field.name, value)
    return module


class Kind[T]:
    """How files hold the class `cls`, under the public `name`.

    `fields` lists those that the class calls as the files do. Each keyword is a further field, with
    the attribute or the dotted path that holds it. `build` makes an instance from those attributes
    and paths. With `subclasses`, one that has no entry of its own is saved as this kind too.
    """

    def __init__(
        self,
        name: str,
        cls: type[T],
        fields: str,
        /,
        build: Callable[[type[T], Attributes], T] = assemble,
        subclasses: bool = False,
        **renamed: str,
    ) -> None:
        self.name, self.cls, self.build, self.subclasses = name, cls, build, subclasses
        self.attributes = {field: field for field in fields.split()} | renamed

    def take_apart(self, value: T) -> dict[str, object]:
        """The value's fields, by their names in a file."""
        return {field: operator.attrgetter(path)(value) for field, path in self.attributes.items()}

    def put_together(self, fields: dict[str, object]) -> T:
        return self.build(self.cls, {self.attributes[name]: x for name, x in fields.items()})


def _build_leaps(cls: type[Leaps], attributes: Attributes) -> Leaps:
    """Of leaps of format 3 only the present state is kept, and a new leap begins there."""
    if list(attributes) != ["now"] or not isinstance(now := attributes["now"], Tracked):
        return assemble(cls, attributes)
    begin = cls.begin
    for _ in now.bands.Q.shape[:-4]:  # the axes of a batch, before runs, rows, rows and bands
        begin = jax.vmap(begin)
    return begin(now)


def _build_replay(cls: type[Replay], attributes: Attributes) -> Replay:
    """A replay of format 3 had only columns of numbers, and did not record how it began."""
    bookmark, labels = attributes["bookmark"], attributes["labels"]
    assert isinstance(bookmark, Bookmark) and isinstance(labels, tuple | None)
    N, is_scaled = bookmark.learnt.vectors.shape[-1], bookmark.scaling is not None
    implied = {
        "measure": name_measure(labels, not np.isnan(np.asarray(attributes["baseline"])).all()),
        "encoding": Encoding.alike(N, "number", is_scaled),
        "why_no_theory": "it was saved by an earlier release, which did not record its start",
    }
    return assemble(cls, implied | attributes)


_RESULT = "model code"
_OVERLAPS = f"{_RESULT} error R Q observables extras"
_IN_ANY_WORLD = f"{_OVERLAPS} hidden_overlaps quadrature_error"
_POINTS = f"{_IN_ANY_WORLD} field values eigenvalues stable ends"
_CONTINUATION = "alpha seed first_run carry N engine"
_OPTIMUM = f"{_RESULT} value at_bound hessian history flat search over"

_RESULTS = (
    Kind("Curve", Curve, f"{_IN_ANY_WORLD} alpha start options"),
    Kind(
        "FixedPoint",
        FixedPoint,
        f"{_IN_ANY_WORLD} eigenvalues eigenvectors escape_rate stable start verb",
    ),
    Kind("Branch", Branch, _POINTS),
    Kind("Branches", Branches, f"{_POINTS} branch bifurcations between start"),
    Kind(
        "Attractor",
        Attractor,
        f"{_RESULT} motion error error_range error_stderr period lyapunov state time start",
    ),
    Kind("Fluctuations", Fluctuations, f"{_OVERLAPS} alpha reliable start N"),
    Kind("Number", Number, f"{_RESULT} value verb arguments"),
    Kind("Runs", Runs, f"{_IN_ANY_WORLD} {_CONTINUATION} examples start input_table"),
    Kind(
        "Moments",
        Moments,
        f"{_RESULT} alpha examples diverged seed first_run start dtype runs N engine input_table",
        mean="_mean",
        std="_std",
    ),
    Kind("Stream", Stream, f"{_RESULT} inputs targets B seed tasks W alpha teachers input_table"),
    Kind(
        "Replay",
        Replay,
        f"{_RESULT} error loss baseline test_error each_row bookmark delay labels columns count "
        "measure encoding why_no_theory running_baseline training_errors test_errors input_spread",
        build=_build_replay,
    ),
    Kind("Optimum", Optimum, _OPTIMUM),
    Kind("ScheduleOptimum", ScheduleOptimum, f"{_OPTIMUM} times constants constant_value"),
    Kind(
        "Fit",
        Fit,
        f"{_RESULT} alpha error loss observed stderr covariance misfit freedom search over",
    ),
)

_PARTS_OF_RESULTS = (
    Kind("Modes", Modes, "R Q extras"),
    Kind("Bifurcation", Bifurcation, "value kind multiplicity point branch"),
    Kind("Statistic", Statistic, "values"),
    Kind("History", History, "params value"),
    Kind("Search", Search, "guess low high start objective options"),
    Kind("TableNote", TableNote, "shape digest"),
    Kind("EachRow", EachRow, "targets predictions losses earlier totals"),
    Kind(
        "Bookmark",
        Bookmark,
        "learnt scaling visited seed latest waiting_inputs waiting_targets totals",
    ),
    Kind("Encoding", Encoding, "kinds rounding gaps categories scale"),
    Kind("Learnt", Learnt, "vectors extras size optax_state"),
    Kind("Scaling", Scaling, "rows first total squares gaps"),
)

_STATES = (
    Kind("State", State, "R Q extras", subclasses=True, hidden_overlaps="_hidden"),
    Kind("Start", Start, "R Q extras alpha made first_R", hidden_overlaps="_hidden"),
    Kind("RandomStart", RandomStart, "Q"),
    Kind("Paused", Paused, f"{_CONTINUATION} dtype shape runs made layout"),
    Kind("Hidden", Hidden, "frame teachers chances layout gram bands shares"),
    Kind("Layout", Layout, "K M tasks blocks heads vectors bands"),
    Kind("Tracked", Tracked, "bands extras"),
    Kind("Bands", Bands, "R Q T"),
    Kind("Shares", Shares, "variances fractions teacher"),
)

_CARRIES = (
    Kind("Overlaps", Overlaps, "R S extras"),
    Kind("Weights", Weights, "W B extras optax_state"),
    Kind("BandFactors", BandFactors, "learner frame extras sizes"),
    Kind(
        "Leaps",
        Leaps,
        "now anchor probe position length tails",
        build=_build_leaps,
        streak="overdraft",
        code="digest",
    ),
)

_PARTS_OF_MODELS = (
    Kind("Switch", Switch, "alpha overlap"),
    Kind("Linear", schedules.Linear, "times values"),
    Kind("Steps", schedules.Steps, "times values"),
    Kind("Periodic", schedules.Periodic, "mean amplitude period"),
)


def _arguments(cls: type) -> str:
    """The fields of a public class, which are the arguments of its constructor."""
    return " ".join(field.name for field in stored_fields(cls))


_PLACEHOLDERS = (
    Kind("MissingFunction", MissingFunction, "name", numbers="_numbers"),
    Kind(
        "MissingModel",
        MissingModel,
        f"{_arguments(AbstractModel)} name sizes",
        numbers="_numbers",
        settings="_settings",
        exchangeable="_exchangeable",
        observable_dims="_observable_dims",
    ),
)


@functools.cache
def by_name() -> dict[str, Kind]:
    """All the kinds. Built-in models and their parts need no entry, as their names are public."""
    built_in = [
        Kind(name, cls, _arguments(cls)) for name, cls in vocabulary.model_classes().items()
    ]
    listed = *_RESULTS, *_PARTS_OF_RESULTS, *_STATES, *_CARRIES, *_PARTS_OF_MODELS, *_PLACEHOLDERS
    return {kind.name: kind for kind in (*built_in, *listed)}


def kind_of(value: object) -> Kind | None:
    """The value's entry in the table. A user's own class has none."""
    kinds = by_name().values()
    exact = (kind for kind in kinds if type(value) is kind.cls)
    inherited = (kind for kind in kinds if kind.subclasses and isinstance(value, kind.cls))
    return next(exact, None) or next(inherited, None)
