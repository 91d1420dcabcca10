"""The sliders, in a window and in a notebook."""

import gc

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backend_bases import MouseEvent

import jaxdrift as jd

LVQ = jd.LVQ(eta=1, delta=0.1)
ALPHAS = np.linspace(0, 20, 21)
RANGES = {"eta": (0.01, 10), "prior": (0.5, 0.9), "gamma": (0, 1)}


@pytest.fixture
def view():
    yield jd.plot.explore(LVQ, ALPHAS, RANGES)
    pyplot.close("all")


def test_a_move_draws_the_curve_and_the_asymptote_and_compiles_nothing(view, caplog):
    moved = LVQ.replace(eta=0.3, prior=0.6)
    with jax.log_compiles():
        view.sliders["eta"].set_val(0.3)
        view.sliders["prior"].set_val(0.6)
    assert "ompil" not in caplog.text
    curve, first, level = (line.get_ydata() for line in view.ax.lines)
    np.testing.assert_array_equal(curve, jd.integrate(moved, ALPHAS).error)
    np.testing.assert_array_equal(first, jd.integrate(LVQ.replace(prior=0.5), ALPHAS).error)
    np.testing.assert_array_equal(level, jd.asymptote(moved).error)


def test_a_setting_that_fails_says_why_and_the_next_one_recovers(view):
    view.sliders["gamma"].set_val(0)
    view.sliders["prior"].set_val(0.9)
    assert view.ax.texts[0].get_text() == "asymptote diverged: the students grow without bound"
    assert np.isnan(view.ax.lines[2].get_ydata()).all()
    view.sliders["gamma"].set_val(0.5)
    assert not view.ax.texts[0].get_text() and np.isfinite(view.ax.lines[2].get_ydata()).all()


def test_the_mouse_moves_a_logarithmic_slider_of_a_figure_that_nobody_keeps():
    figure = jd.plot.explore(LVQ, ALPHAS, RANGES).figure
    gc.collect()
    place = figure.axes[1].transAxes.transform((1 / 3, 0.5))
    figure.canvas.callbacks.process(
        "button_press_event", MouseEvent("button_press_event", figure.canvas, *place, 1)
    )
    expected = jd.integrate(LVQ.replace(eta=0.1, prior=0.5), ALPHAS).error
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), expected, rtol=0.01)
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({}, "ranges must give"),
        ({"etta": (0, 1)}, "did you mean 'eta'"),
        ({"eta": 1}, "must be two numbers"),
        ({"eta": (2, 1)}, "low < high"),
        ({"prior": (0, 2)}, r"high end of ranges\['prior'\]"),
    ],
)
def test_bad_ranges_are_refused(ranges, message):
    with pytest.raises(ValueError, match=message):
        jd.plot.explore(LVQ, ALPHAS, ranges)
