import matplotlib
import numpy as np
import pytest
from helpers import LVQ
from matplotlib.figure import Figure

import jaxdrift as jd


@pytest.fixture
def ax():
    before = dict(matplotlib.rcParams)
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()
    assert dict(matplotlib.rcParams) == before


def test_curves_are_lines_and_runs_are_error_bars_in_the_same_colour(ax):
    curves = [jd.integrate(LVQ.replace(eta=eta), [0, 1, 2]) for eta in (1, 2)]
    runs = jd.simulate(LVQ.replace(eta=2), [0, 1, 2], N=20, runs=8)
    assert jd.plot.curves(*curves, runs, ax=ax) is ax
    first, second, dots = ax.lines
    np.testing.assert_array_equal(second.get_ydata(), curves[1].error)
    np.testing.assert_allclose(dots.get_ydata().astype(float), runs.error.mean(axis=0))
    bars = np.array(ax.collections[0].get_segments())
    np.testing.assert_allclose(
        np.diff(bars[:, :, 1])[:, 0], 2 * runs.error.std(axis=0, ddof=1), atol=1e-12
    )
    assert dots.get_color() == second.get_color() != first.get_color()
    assert first.get_linestyle() != second.get_linestyle()
    assert (first.get_label(), ax.get_xlabel()) == (r"$\eta$ = 1", r"$\alpha$")


def test_overlaps(ax):
    curve = jd.integrate(LVQ, [0, 1, 2])
    lines = {line.get_label(): line for line in jd.plot.overlaps(curve, ax=ax).lines}
    np.testing.assert_array_equal(lines["$R_{21}$"].get_ydata(), curve.R[:, 1, 0])


def test_a_map_puts_the_last_axis_across(ax):
    grid = jd.sweep(
        lambda model: model.eta + model.delta, LVQ, {"delta": [0, 1], "eta": [1, 10, 100]}
    )
    jd.plot.sweep(grid, ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_array(), [[1, 10, 100], [2, 11, 101]])
    assert (ax.get_xlabel(), ax.get_xscale(), ax.get_ylabel()) == (r"$\eta$", "log", r"$\delta$")


def test_path_ends_on_the_optimum(ax):
    best = jd.optimize(
        LVQ, objective=lambda model: (model.eta - 3) ** 2 + (model.gamma - 1) ** 2, scan=False
    )
    steps = jd.plot.path(best, ax=ax).lines[0].get_xydata()
    np.testing.assert_allclose(steps[[0, -1]], [[1, 0.05], [3, 1]], rtol=1e-6)


def test_schedules_of_different_size_get_an_axis_each(ax):
    eta, gamma = jd.schedules.steps([2], [1, 3]), jd.schedules.linear([0, 4], [0, 0.01])
    model = LVQ.replace(eta=eta, gamma=gamma, switches=[jd.Switch(3, 0)])
    assert jd.plot.schedules(model, [0, 1, 2], ax=ax) is ax
    left, right = ax.figure.axes
    assert left.lines[0].get_ydata().tolist() == [1, 1, 3]
    assert left.lines[1].get_xdata()[0] == 3
    np.testing.assert_allclose(right.lines[0].get_ydata(), [0, 0.0025, 0.005])
    assert (left.get_ylabel(), right.get_ylabel()) == (r"$\eta$", r"$\gamma$")


def test_moments_are_drawn_as_their_runs_are_and_for_each_class(ax):
    both = [jd.simulate(LVQ, [0, 1, 2], N=20, runs=8, keep_runs=keep) for keep in (True, False)]
    jd.plot.curves(*both, quantity="class_errors", errorbars="sem", ax=ax)
    bars = np.array([collection.get_segments() for collection in ax.collections])
    np.testing.assert_allclose(bars[:2], bars[2:], atol=1e-12)
    np.testing.assert_allclose(bars[1, :, :, 1].mean(1), both[0].class_errors[:, :, 1].mean(0))


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(TypeError, match="Curve or Runs"):
        jd.plot.curves(LVQ)
