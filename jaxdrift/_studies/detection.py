"""How soon the running loss shows a small change of task, and how often it raises a false alarm.

The alarm is on while the running loss is above a threshold. Its false alarms are the share of the
time that it is on before the change, and its delay is the time until it is on in half the runs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import xarray
from jaxtyping import Array
from matplotlib.axes import Axes
from scipy.special import ndtri

import jaxdrift as jd

from .study import Study, claim

_N, _RUNS, _CHANGE = 1000, 4096, 30
_LEARNER = jd.SCM(0.3, K=1, M=1, delta=0.001, noise_std=0.5)
_BEFORE, _DELAYS = np.linspace(20, _CHANGE - 1, 10), np.linspace(0, 8, 81)
_ALPHAS = np.append(_BEFORE, _CHANGE + _DELAYS)
_FALSE_ALARMS, _AIM = np.geomspace(0.003, 0.3, 9), 0.01


def _delay(threshold: Array, centre: Array | np.ndarray) -> Array:
    """The time until the running loss's `centre` first reaches the threshold; NaN if never."""
    after = jax.lax.cummax(jnp.asarray(centre[len(_BEFORE) :]))
    return jnp.interp(threshold, after, _DELAYS, right=jnp.nan)


def _thresholds(
    model: jd.AbstractModel, rest: jd.State, false_alarms: float | np.ndarray
) -> tuple[Array, jd.Curve]:
    curve = jd.integrate(model, _ALPHAS, start=rest)
    spread = jd.fluctuations(model.replace(switches=()), _BEFORE[-1:], N=_N, start=rest)
    return curve.running_loss[0] - ndtri(false_alarms) * spread.running_loss[0], curve


def _table(model: jd.AbstractModel, rest: jd.State) -> tuple[xarray.Dataset, jd.Curve, jd.Runs]:
    thresholds, curve = _thresholds(model, rest, _FALSE_ALARMS)
    runs = jd.simulate(model, _ALPHAS, N=_N, runs=_RUNS, start=rest)
    losses = np.asarray(runs.running_loss)
    columns = {
        "threshold": thresholds,
        "delay": _delay(thresholds, curve.running_loss),
        "false_alarms_in_runs": (losses[:, : len(_BEFORE), None] > thresholds).mean(axis=(0, 1)),
        "delay_in_runs": _delay(thresholds, np.median(losses, axis=0)),
    }
    data = {name: ("false_alarms", np.asarray(x)) for name, x in columns.items()}
    labels = {"false_alarms": _FALSE_ALARMS, "memory": float(model.optimizer.memory)}
    return xarray.Dataset(data, labels), curve, runs


def detection() -> Study:
    tracker = jd.optimize(_LEARNER, "eta", scan=False).model
    rest = jd.asymptote(tracker).state
    watcher = tracker.replace(optimizer=jd.Feedback(1.5, 0), switches=[jd.Switch(_CHANGE, 0.95)])

    def delay(model: jd.AbstractModel) -> Array:
        threshold, curve = _thresholds(model, rest, _AIM)
        return _delay(threshold, curve.running_loss)

    path = "optimizer.memory"
    best = jd.optimize(watcher, path, objective=delay, bounds={path: (0.45, 3)}, scan=False)
    memories = [factor * best.params[path] for factor in (0.5, 1, 4)]
    tables, curves, runs = zip(
        *(_table(watcher.replace(**{path: m}), rest) for m in memories), strict=True
    )
    spread = jd.fluctuations(best.model, _ALPHAS, N=_N, start=rest)

    def draw(course: Axes, tradeoff: Axes) -> None:
        labels = ["theory", "predicted deviation", f"{_RUNS} runs, $N$ = {_N}"]
        jd.plot.curves(
            curves[1], spread, runs[1], ax=course, quantity="running_loss", labels=labels
        )
        course.axhline(float(_thresholds(best.model, rest, _AIM)[0]), color="k", linestyle=":")
        course.set_title(f"the best memory, and the threshold for {_AIM:.0%}")
        for table, style, marker in zip(tables, ("--", "-", "-."), "sod", strict=True):
            label = f"memory {table.memory.item():.2f}"
            (line,) = tradeoff.semilogx(table.false_alarms, table.delay, style, label=label)
            dots = {"color": line.get_color(), "markerfacecolor": "white", "markersize": 4}
            tradeoff.plot(table.false_alarms_in_runs, table.delay_in_runs, marker, **dots)
        tradeoff.set(
            xlabel="false alarms", ylabel=r"delay in $\alpha$", title="theory, and runs as dots"
        )
        tradeoff.legend(fontsize="small")

    every = xarray.concat(tables, "memory")
    ratios = (every.false_alarms_in_runs / every.false_alarms).values
    often, lags = _FALSE_ALARMS >= 0.009, abs(every.delay_in_runs / every.delay - 1).values
    deviation = np.asarray(runs[1].running_loss.std(axis=0, ddof=1) / spread.running_loss)
    others = [float(delay(watcher.replace(**{path: m}))) for m in memories[::2]]
    claims = [
        claim(
            "The theory gives the spread of the running loss to 5%",
            f"that of the runs is {deviation.min():.3f} to {deviation.max():.3f} times it",
            np.max(abs(deviation - 1)) < 0.05,
        ),
        claim(
            "It gives the delay to 10%",
            "for the three memories it is off by up to "
            + ", ".join(f"{x:.0%}" for x in np.nanmax(lags, axis=1)),
            *(np.nanmax(lags, axis=1) < 0.1),
        ),
        claim(
            "It gives false alarms of 1% or more to 25%",
            f"the runs have {ratios[:, often].min():.2f} to {ratios[:, often].max():.2f} times "
            f"those, and up to {ratios.max():.2f} times the rarer ones",
            *(abs(row[often] - 1).max() < 0.25 for row in ratios),
        ),
        claim(
            f"At {_AIM:.0%} of false alarms, a shorter and a longer memory are both worse",
            f"the memory {memories[1]:.2f} has the delay {best.value:.2f}; half of it has "
            + " and four times it ".join("no alarm" if np.isnan(x) else f"{x:.2f}" for x in others),
            *(not x <= best.value for x in others),
        ),
    ]
    return Study([("detector", table) for table in tables], (1, 2), draw, claims)
