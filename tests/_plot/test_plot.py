import dataclasses
import pickle

import jax
import matplotlib
import numpy as np
import pytest
import xarray
from helpers import LVQ, Perceptron
from matplotlib.figure import Figure

import jaxdrift as jd
from jaxdrift._cli import figures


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


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_legend_tells_spectra_apart(ax):
    curve = jd.integrate(LVQ, [0, 1, 2])
    laws = (jd.Spectrum.power_law(exponent, 1000) for exponent in (0.5, 0.6))
    spectra = None, jd.Spectrum([3, 0.5]), jd.Spectrum([2, 0.5]), *laws
    curves = (dataclasses.replace(curve, model=LVQ.replace(spectrum=x)) for x in spectra)
    white, first, second, many, _ = legend_of(jd.plot.curves(*curves, ax=ax))
    assert white == "white inputs"
    assert "variances = 3, 0.5" in first
    assert "variances = 2, 0.5" in second
    assert "top variance" in many
    assert len(many) < 80


def test_several_calls_draw_what_one_call_draws(ax):
    results = [jd.integrate(LVQ.replace(eta=eta), [0, 1, 2]) for eta in (1, 2, 2)]
    results.append(jd.simulate(LVQ, [0, 1, 2], N=20, runs=8))
    for result in results:
        jd.plot.curves(result, ax=ax)
    together = jd.plot.curves(*results, ax=Figure().subplots())
    assert legend_of(ax) == legend_of(together)
    assert len(set(legend_of(ax))) == 4
    colours = [line.get_color() for line in ax.lines]
    assert colours == [line.get_color() for line in together.lines]
    assert len(set(colours)) == 3
    assert colours[3] == colours[0]
    assert legend_of(pickle.loads(pickle.dumps(ax.figure)).axes[0]) == legend_of(ax)


def test_matplotlibs_keywords_and_several_quantities(ax):
    curve, runs = jd.integrate(LVQ, [0, 1, 2]), jd.simulate(LVQ, [0, 1, 2], N=20, runs=8)
    jd.plot.curves(curve, ax=ax, quantity=["error", "specialization"], lw=3)
    jd.plot.curves(runs, ax=ax, c="red", marker="x", capsize=2, label="mine")
    error, specialization, dots = ax.lines[:3]
    np.testing.assert_array_equal(specialization.get_ydata(), curve.specialization)
    assert (error.get_linewidth(), dots.get_color(), dots.get_marker()) == (3, "red", "x")
    assert error.get_color() != specialization.get_color()
    assert legend_of(ax) == [r"$\epsilon_g$", "specialisation $S$", "mine"]
    with pytest.raises(AttributeError, match="colour"):
        jd.plot.curves(curve, ax=ax, colour="red")


def test_models_with_an_array_field_are_told_apart(ax):
    class Tabled(Perceptron):
        table: jax.Array = dataclasses.field(default_factory=lambda: np.ones((3, 5)))

    curve = jd.integrate(LVQ, [0, 1, 2])
    models = Tabled(1), Tabled(1, table=np.eye(3, 5))
    jd.plot.curves(*(dataclasses.replace(curve, model=model) for model in models), ax=ax)
    assert len(set(legend_of(ax))) == 2
    assert max(map(len, legend_of(ax))) < 40


@pytest.mark.parametrize("layout", [None, "constrained", "tight", "shrunk later"])
@pytest.mark.parametrize("etas", [[1], [0.1, 0.5, 2]])
def test_a_legend_stays_off_the_data_at_the_width_of_a_column(etas, layout):
    later = layout == "shrunk later"
    figure = Figure((9, 7) if later else (3.4, 2.6), layout="constrained" if later else layout)
    ax, models = figure.subplots(), [LVQ.replace(eta=eta) for eta in etas]
    for model in models:
        jd.plot.curves(jd.integrate(model, [0, 1, 2]), ax=ax)
        jd.plot.curves(jd.simulate(model, [0, 1, 2], N=20, runs=8), ax=ax)
    figure.set_size_inches(3.4, 2.6)
    figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert figure.bbox.count_contains(box.corners()) == 4
    assert not box.overlaps(ax.xaxis.get_tightbbox())
    lines = [line.get_xydata() for line in ax.lines if line.get_linestyle() != "None"]
    for points in *lines, *(bar for bars in ax.collections for bar in bars.get_segments()):
        dense = np.linspace(points[:-1], points[1:], 200).reshape(-1, 2)
        assert not box.count_contains(ax.transData.transform(dense))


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
    assert ax.get_legend() is None


def failing(**variables):
    """Values on a grid of 2 × 3 cells, with further variables."""
    error = [[0.1, np.nan, np.nan], [np.inf, 0.2, np.nan]]
    coords = {"delta": [0, 1], "eta": [1, 2, 3]}
    return xarray.Dataset({"error": (("delta", "eta"), error), **variables}, coords)


STATUS = ("delta", "eta"), [[0, 1, 1], [0, 0, 2]]


def hatched(ax):
    """The (delta, eta) of the cells under each label."""
    cells = [(delta, eta) for delta in (0, 1) for eta in (1, 2, 3)]
    patches = [patch for patch in ax.patches if patch.get_hatch()]
    assert len({patch.get_hatch() for patch in patches}) == len(patches)
    assert legend_of(ax)[1:] == [patch.get_label() for patch in patches]
    return {
        x.get_label(): [c for c in cells if x.get_path().contains_point(c[::-1])] for x in patches
    }


def test_a_map_names_its_failed_cells(ax):
    assert hatched(jd.plot.sweep(failing(status=STATUS), ax=ax)) == {
        "diverged": [(0, 2), (0, 3)],
        "oscillates": [(1, 3)],
        "infinite": [(1, 1)],
    }
    assert (ax.get_xlim(), ax.get_ylim()) == ((0.5, 3.5), (-0.5, 1.5))


def test_cells_without_a_number_are_named_without_a_status_too(ax):
    assert hatched(jd.plot.sweep(failing(), ax=ax)) == {
        "infinite": [(1, 1)],
        "no value (NaN)": [(0, 2), (0, 3), (1, 3)],
    }


def test_a_quantity_has_the_status_of_its_own_result_and_of_its_worst_run(ax):
    runs = np.array([[[0, 0, np.nan], [0, 0, 0]], [[0, 3, np.nan], [0, 1, 0]]])
    own, cell = (("run", "delta", "eta"), runs), (STATUS[0], [[0, 0, 4], [0, 0, 0]])
    grid = failing(other_status=STATUS, end_status=own, status=cell).rename(error="end_error")
    assert hatched(jd.plot.sweep(grid, ax=ax)) == {
        "diverged": [(1, 2)],  # it has a number, which the other run gave
        "not converged": [(0, 2)],
        "invalid input": [(0, 3)],
        "infinite": [(1, 1)],
        "no value (NaN)": [(1, 3)],
    }


def marked(ax):
    """The places along the x-axis that are marked in each colour."""
    found = {}
    for marks in ax.collections:
        for x, _ in marks.get_offsets():
            found.setdefault(matplotlib.colors.to_hex(marks.get_facecolor()[0]), []).append(x)
    return [sorted(found.get(line.get_color().lower(), [])) for line in ax.lines]


def test_lines_mark_their_failed_points_in_their_own_colour(ax):
    jd.plot.sweep(failing(status=STATUS), ax=ax, lines=True)
    assert legend_of(ax)[2:] == ["diverged", "oscillates", "infinite"]
    assert marked(ax) == [[2, 3], [1, 3]]
    assert ax.get_xlim()[1] > 3
    assert 0.2 < ax.get_ylim()[1] < 0.25


def test_every_status_has_its_own_mark(ax):
    codes = [status.value for status in jd.Status]
    error = np.where(codes, np.nan, 0.1)
    jd.plot.sweep(xarray.Dataset({"error": ("eta", error), "status": ("eta", codes)}), ax=ax)
    assert legend_of(ax) == [r"$\epsilon_g$", *(str(status) for status in jd.Status if status)]
    shapes = {marks.get_paths()[0].vertices.tobytes() for marks in ax.collections}
    assert len(shapes) == len(codes) - 1


def test_a_curve_is_marked_from_where_it_fails(ax):
    grid = failing(status=("delta", [1, 0])).rename(eta="alpha").isel(delta=0)
    assert marked(jd.plot.sweep(grid, ax=ax)) == [[2, 3]]
    assert legend_of(ax) == [r"$\epsilon_g$", "diverged"]


def test_the_command_line_keeps_the_status(ax):
    figures._sweep(failing(status=STATUS).expand_dims(gamma=[0, 1]).expand_dims(run=2, axis=-1), ax)
    assert legend_of(ax)[2:] == ["diverged", "oscillates", "infinite"]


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
    with pytest.raises(TypeError, match="one of Curve, Runs"):
        jd.plot.curves(LVQ)


def test_a_mean_over_the_surviving_runs_is_marked_and_a_deviation_is_named(ax):
    dims, coords = ("eta", "run"), {"eta": [1, 2], "alpha": 200}
    variables = {"error": (dims, [[0.1, 0.1], [0.2, np.nan]]), "status": (dims, [[0, 0], [0, 1]])}
    grid = xarray.Dataset(variables, coords).mean("run")
    assert marked(jd.plot.sweep(grid, ax=ax)) == [[2]]
    assert "deviation" not in ax.get_ylabel()
    assert "deviation" in jd.plot.sweep(grid.assign(reliable=True), ax=ax).get_ylabel()


def test_a_replay_is_a_moving_mean_beside_its_baselines_once():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 6)), np.where(rng.random(300) < 0.3, "up", "down")
    found, other = (jd.replay(jd.Softmax(x, threshold_eta=0.1), X, y) for x in (0.5, 1))
    ax = jd.plot.curves(found, other, window=20)
    mean, baseline, running, _ = ax.lines
    for line, wrong in (mean, found.predictions != y), (baseline, np.append(0, y[1:] != y[:-1])):
        expected = np.convolve(wrong, np.ones(20) / 20, "valid")
        np.testing.assert_allclose(line.get_ydata()[1:], expected[1:], atol=1e-12)
    assert mean.get_xdata()[0] == 9.5 / 6
    assert baseline.get_label() == "the previous label"
    assert running.get_label() == "the commonest label so far"
    assert ax.get_ylabel() == "share of wrong labels"

    (line,) = jd.plot.curves(found, quantity=lambda x: x.predictions == "up", window=300).lines
    assert line.get_ydata() == [np.mean(found.predictions == "up")]


def test_a_quantity_may_be_a_function():
    curve = jd.integrate(jd.LVQ(1), [1, 2])
    (line,) = jd.plot.curves(curve, quantity=lambda x: x.Q[..., 0, 1]).lines
    np.testing.assert_array_equal(line.get_ydata(), curve.Q[:, 0, 1])
    with pytest.raises(ValueError, match=r"shape begins with \(2,\)"):
        jd.plot.curves(curve, quantity=lambda x: x.error.mean())
    grid = jd.sweep(lambda model: model.eta, jd.LVQ(1), {"eta": [1, 2]})
    assert jd.plot.sweep(grid, lambda x: 3 * x.value).lines[0].get_ydata().tolist() == [3, 6]
