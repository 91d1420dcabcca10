"""`explore`: a learning curve that follows a slider for each field."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.widgets import Slider
from numpy.typing import ArrayLike

from .._base.checks import NumbersLike, choice
from .._core import fields
from .._core.configured import expose_fields
from .._core.model import AbstractModel
from .._results.curve import Curve
from .._results.fixed_point import FixedPoint
from .._results.starts import StartLike, single_start
from .._results.status import Status
from .._theory.curves import integrate
from .._theory.fixed_points import asymptote
from .plotted import quantity_of
from .style import COLOURS, spans_decades, symbol

type Ranges = dict[str, tuple[float, float]]

_MOST_SLIDERS = 6
_HEIGHT, _FOR_A_SLIDER = 4.2, 0.35  # inches
_FIRST_DESCENT = 0.05  # the share of the time that does not set the top of the frame
_CAUSES = {
    Status.diverged: "the students grow without bound",
    Status.oscillates: "the flow keeps moving; see jd.attractor",
    Status.not_converged: "the solver ran out of steps",
    Status.invalid_input: "a number is outside its range",
    Status.inaccurate: "its accuracy is lost, as in chaos",
}


class Control(Protocol):
    """What the sliders of a window and of a notebook have in common."""

    def set_val(self, val: float) -> None: ...


class Explorer:
    """What `explore` returns: its `figure` and `ax`, the present `model`, and `sliders` by field.

    `sliders["eta"].set_val(0.5)` moves one as the mouse does.
    """

    def __init__(
        self,
        figure: Figure,
        model: AbstractModel,
        alphas: NumbersLike,
        quantity: str,
        start: StartLike,
    ) -> None:
        self.figure, self.ax, self.model = figure, figure.add_subplot(), model
        self.sliders: dict[str, Control] = {}
        self._alphas, self._quantity, self._start = alphas, quantity, start
        self._values: dict[str, float] = {}
        self._first, self._settles = model, model.timeline.settles

        curve = integrate(model, alphas, start=start, throw=False)
        name, y = quantity_of(curve, quantity)
        y = np.reshape(y, (len(curve.alpha), -1))
        self._curves = self.ax.plot(curve.alpha, y, color=COLOURS[0], linewidth=2)
        ghosts = self.ax.plot(curve.alpha, y, color="0.8", linewidth=1.2, zorder=1)
        self._levels = self.ax.plot(curve.alpha, y * np.nan, "--", color=COLOURS[1], linewidth=1.2)
        names = {"curve": self._curves[0], "at first": ghosts[0]}
        names |= {"asymptote": self._levels[0]} if self._settles else {}
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3, "frameon": False}
        self.ax.legend(names.values(), names.keys(), **above)
        self.ax.set(xlabel=symbol("alpha"), ylabel=symbol(name))
        self._message = self.ax.text(0.5, 0.5, "", color="#B22200", ha="center", va="center")
        self._message.set(
            transform=self.ax.transAxes, backgroundcolor=(1, 1, 1, 0.7), parse_math=False
        )

    def show_setting(self, values: Mapping[str, float]) -> None:
        """Solves for these new values, and updates the lines or says why there are none."""
        self._values |= values
        for line in self._curves + self._levels:
            line.set_ydata(np.full(np.shape(line.get_xdata()), np.nan))
        try:
            with warnings.catch_warnings(action="ignore"):  # the figure says the same
                self.model = self._first.replace(**self._values)
                messages = self._solve()
        except ValueError as refusal:  # each range is valid alone, but they may not be together
            messages = [textwrap.fill(str(refusal), 70)]
        self._message.set_text("\n".join(messages))
        self._fit_frame()

    def _fit_frame(self) -> None:
        """Frames the lines, but lets a steep first descent leave at the top."""
        y = np.array([line.get_ydata() for line in self.ax.lines], float)
        x, is_known = np.asarray(self._curves[0].get_xdata()), np.isfinite(y)
        later = y[is_known & (x >= x[0] + _FIRST_DESCENT * np.ptp(x))]
        if later.size and (low := y[is_known].min()) < (high := y[is_known].max()):
            high = min(high, 2 * later.max()) if low >= 0 < later.max() else high
            self.ax.set_ylim(low - (high - low) / 20, high + (high - low) / 20)

    def _solve(self) -> list[str]:
        model, start, messages = self.model, self._start, []
        results: dict[str, tuple[Curve | FixedPoint, list[Line2D]]] = {
            "curve": (integrate(model, self._alphas, start=start, throw=False), self._curves)
        }
        if self._settles:
            results["asymptote"] = asymptote(model, start=start, throw=False), self._levels
        for name, (result, lines) in results.items():
            y = np.reshape(np.asarray(quantity_of(result, self._quantity)[1]), (-1, len(lines)))
            for line, column in zip(lines, y.T, strict=True):
                line.set_ydata(np.broadcast_to(column, np.shape(line.get_xdata())))
            if status := Status(int(result.code)):
                messages.append(f"{name} {status}: {_CAUSES[status]}")
            elif np.isnan(y).all():
                messages.append(f"this model's {name} has no {self._quantity}")
        return messages


def explore(
    model: AbstractModel,
    alphas: NumbersLike,
    ranges: Mapping[str, Sequence[ArrayLike]],
    *,
    quantity: str = "error",
    start: StartLike = None,
) -> Explorer:
    """The learning curve and its asymptote, with a slider for each field in `ranges`.

    In a script, follow it with `matplotlib.pyplot.show()`. A notebook shows it at once, and needs
    ipywidgets. There may be six sliders. Each begins at the model's value, or at the nearer end of
    its range, and a range of several decades is logarithmic. The call solves at the ends of the
    ranges, so that a move finds its programs compiled. The result has the `figure`, its `ax`, the
    `sliders` by field, and the `model` that is shown.

    >>> view = explore(jd.LVQ(eta=1), range(41), {"eta": (0.05, 2), "delta": (0, 0.5)})
    >>> view.sliders["delta"].set_val(0.1)
    >>> float(view.model.delta)
    0.1
    """
    checked = _check_ranges(model, ranges)
    single_start(model, start)
    exposed = expose_fields(model, list(checked))
    first = {k: float(np.clip(fields.read(exposed, k), *ends)) for k, ends in checked.items()}
    # A notebook's inline figures are pictures, which Matplotlib's own sliders cannot move.
    is_inline = "inline" in matplotlib.get_backend()
    rows = 0 if is_inline else len(checked)
    figure = _new_figure(_HEIGHT + rows * _FOR_A_SLIDER, is_inline)
    view = Explorer(figure, model.replace(**first), alphas, quantity, start)
    for corner in itertools.product(*checked.values()):
        view.show_setting(dict(zip(checked, corner, strict=True)))
    view.show_setting(first)
    (_add_notebook_sliders if is_inline else _add_window_sliders)(view, checked, first)
    return view


def _check_ranges(model: AbstractModel, ranges: Mapping[str, Sequence[ArrayLike]]) -> Ranges:
    if not isinstance(model, AbstractModel):
        raise TypeError(f"model must be a learner, such as LVQ(eta=1), got {model!r}")
    if not isinstance(ranges, Mapping) or not 1 <= len(ranges) <= _MOST_SLIDERS:
        raise ValueError(
            f"ranges must give (low, high) for 1 to {_MOST_SLIDERS} fields, like "
            f'{{"eta": (0.05, 2)}}, got {ranges!r}'
        )
    model, checked = expose_fields(model, list(ranges)), {}
    for field, pair in ranges.items():
        if field in model.schedules():
            paths = [x for x in fields.scalar_paths(model) if x.startswith(f"{field}.")]
            raise ValueError(
                f"{field} is a schedule, so give a range to one of its numbers: {paths}"
            )
        choice("each key of ranges", field, fields.scalar_paths(model))
        checked[field] = fields.range_at(model, field).finite_interval(f"ranges[{field!r}]", pair)
    return checked


def _new_figure(height: float, is_inline: bool) -> Figure:
    """The margins are fixed, since an automatic layout would take as long as the drawing."""
    from matplotlib import pyplot

    figure = (Figure if is_inline else pyplot.figure)(figsize=(6.4, height))
    figure.set_layout_engine("none")
    bottom = (height - _HEIGHT + 0.6) / height
    figure.subplots_adjust(left=0.14, right=0.96, bottom=bottom, top=1 - 0.4 / height)
    return figure


def _add_window_sliders(view: Explorer, ranges: Ranges, first: dict[str, float]) -> None:
    row = _FOR_A_SLIDER / view.figure.get_figheight()
    for number, (field, (low, high)) in enumerate(ranges.items(), 1):
        ax = view.figure.add_axes((0.25, (len(ranges) - number + 0.3) * row, 0.6, 0.6 * row))
        slider = Slider(ax, symbol(field), low, high, valinit=first[field], valfmt="%.3g")
        if spans_decades([low, high]):
            ax.set_xscale("log")
            ax.set_axis_off()
        slider.drawon = False  # its own redraw would come before the new curve
        slider.on_changed(_on_move(view, field, view.figure.canvas.draw_idle))
        view.sliders[field] = slider
    # Matplotlib holds sliders only weakly, so the figure keeps them for a caller who does not.
    view.figure.canvas.mpl_connect("close_event", lambda _: view.sliders.clear())


def _add_notebook_sliders(view: Explorer, ranges: Ranges, first: dict[str, float]) -> None:
    try:
        import ipywidgets
        from IPython.display import display
    except ImportError as error:
        raise ImportError(
            "explore needs ipywidgets in a notebook: pip install ipywidgets"
        ) from error

    picture, widgets = ipywidgets.Image(format="png"), []

    def redraw() -> None:
        view.figure.savefig(file := io.BytesIO(), format="png", pil_kwargs={"compress_level": 1})
        picture.value = file.getvalue()

    for field, ends in ranges.items():
        is_wide = spans_decades(ends)
        low, high = np.log10(ends) if is_wide else ends
        kind = ipywidgets.FloatLogSlider if is_wide else ipywidgets.FloatSlider
        look = {"step": (high - low) / 500, "description": field, "readout_format": ".3g"}
        widgets.append(slider := kind(value=first[field], min=low, max=high, **look))
        move = _on_move(view, field, redraw)
        slider.observe(lambda change, move=move: move(change["new"]), "value")
        view.sliders[field] = _Widget(slider)
    redraw()
    display(ipywidgets.VBox([picture, *widgets]))


class _Widget:
    """A slider of ipywidgets, with the method that Matplotlib's has."""

    def __init__(self, slider: object) -> None:
        self.widget = slider

    def set_val(self, val: float) -> None:
        self.widget.value = val  # pyright: ignore[reportAttributeAccessIssue]


def _on_move(view: Explorer, field: str, redraw: Callable[[], None]) -> Callable[[float], None]:
    def move(value: float) -> None:
        view.show_setting({field: float(value)})
        redraw()

    return move
