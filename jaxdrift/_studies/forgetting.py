"""What learning a second task does to the first, and how replay limits that."""

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study, agreement, claim, deviations

_SWITCH, _END = 100, 150
_WEIGHTS = [jd.schedules.steps([_SWITCH], values) for values in ([1, 0], [0, 1])]
# The students start specialised, so that no plateau holds the first task up.
_R, _Q = 0.3 * np.eye(2), 0.5 * np.eye(2)
_SHARED, _HEADS = "one head", "a head for each task"
_REPLAYED = "tasks.weights.0"


def _sequence(similarity: float, heads: bool) -> tuple[jd.SCM, jd.State]:
    model = jd.SCM(0.8, readout_eta=0.8 * heads, tasks=jd.Tasks(_WEIGHTS, similarity, heads))
    return model, jd.State(np.hstack([_R, similarity * _R]), _Q)


def _against_similarity(heads: bool) -> xarray.Dataset:
    """Forgetting is the rise of the first task's error. Transfer is the fall of the second task's
    mean error while it is learnt, compared with that after an unrelated first task.
    """
    similarities, alphas = np.linspace(0, 1, 21), np.linspace(_SWITCH, _END, 101)
    cases = (_sequence(similarity, heads) for similarity in similarities)
    errors = np.array([jd.integrate(m, alphas, start=start).task_errors for m, start in cases])
    second = errors[..., 1].mean(axis=1)
    columns = {"forgetting": errors[:, -1, 0] - errors[:, 0, 0], "transfer": second[0] - second}
    data = {name: ("similarity", values) for name, values in columns.items()}
    return xarray.Dataset(data, {"similarity": similarities, "heads": heads})


def _both_errors(curve: jd.Curve) -> float:
    return curve.task_errors.mean()


def forgetting() -> Study:
    tables = {_SHARED: _against_similarity(False), _HEADS: _against_similarity(True)}
    (model, start), alphas = _sequence(0.5, False), np.linspace(0, _END, 301)
    curve = jd.integrate(model, alphas, start=start)
    runs = jd.simulate(model, alphas[::15], N=2000, runs=16, start=start)

    # From the switch on, the second task has the weight 1 and the first is replayed.
    learnt, later = jd.integrate(model, [_SWITCH], start=start), np.linspace(_SWITCH, _END, 501)
    mixed, bounds = model.replace(**{"tasks.weights": [1, 1]}), {_REPLAYED: (0, 10)}
    options = {"horizon": _END, "knots": 21, "start": learnt, "bounds": bounds}
    best = jd.optimize_schedule(mixed, _REPLAYED, objective=_both_errors, **options)
    none = float(_both_errors(jd.integrate(model, later, start=learnt)))
    weight = np.asarray(best.params[_REPLAYED])
    replay = xarray.Dataset({"share": ("alpha", weight / (1 + weight))}, {"alpha": best.times})

    def draw(sequence: Axes, lost: Axes, gained: Axes, replayed: Axes) -> None:
        jd.plot.curves(curve, runs, ax=sequence, quantity="task_errors")
        sequence.set_title("one task after the other, similarity 0.5")
        for ax, quantity in (lost, "forgetting"), (gained, "transfer"):
            for (name, table), style in zip(tables.items(), ("-", "--"), strict=True):
                ax.plot(table.similarity, table[quantity], style, label=name)
            ax.set(xlabel="similarity", ylabel=quantity)
            ax.legend(fontsize="small")
        replayed.plot(replay.alpha, replay.share)
        replayed.set(xlabel=r"$\alpha$", ylabel="share of the first task", ylim=(-0.02, 1))
        replayed.set_title("the replay with the least mean of both errors")

    lost, gained = (tables[_SHARED][name].values for name in ("forgetting", "transfer"))
    exact = 4 / np.pi * (np.pi / 6 - np.arcsin(tables[_SHARED].similarity.values / 2))
    claims = [
        claim(
            "With one head, more similar tasks forget less",
            f"from {lost[0]:.3f} at the similarity 0 to {lost[-1]:.0e} at 1; complete forgetting "
            f"would be at most {np.max(exact - lost):.3f} more",
            np.all(np.diff(lost) < 0),
        ),
        claim(
            "With one head, more similar tasks transfer more",
            f"up to {gained.max():.4f} of the second task's mean error",
            np.all(np.diff(gained) > 0),
        ),
        claim(
            "Replay lowers the mean of both errors, and a schedule more than a constant share",
            f"{none:.4f} without, {best.constant_value:.4f} with the best constant share, and "
            f"{best.value:.4f} with the best schedule",
            best.constant_value < 0.99 * none,
            best.value < 0.99 * best.constant_value,
        ),
        agreement("two tasks, 16 runs, N = 2000", deviations(curve, runs)),
    ]
    sequence = curve.to_xarray().task_errors
    errors = {f"task_errors_{task + 1}": sequence.isel(task=task) for task in (0, 1)}
    series = [("sequence", xarray.Dataset(errors)), *tables.items(), ("best replay", replay)]
    return Study(series, (2, 2), draw, claims)
