"""Streams as people have them: words, booleans and gaps; and predictions for new rows."""

import datetime
import decimal
import enum

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pyarrow
import pytest
from helpers import approx, rare, slow
from scipy.special import softmax

import jaxdrift as jd

ROWS = 200
RNG = np.random.default_rng(0)
TABLE = pandas.DataFrame(
    {
        "price": 1000 + 3 * RNG.normal(size=ROWS),
        "region": RNG.choice(["north", "south"], ROWS),
        "open": RNG.random(ROWS) < 0.4,
        "size": RNG.normal(size=ROWS),
    },
    index=np.arange(ROWS) * 2,
)
TABLE.iloc[[0, 1, 50, 120], 0], TABLE.iloc[[7, 130], 1] = np.nan, None
TABLE.iloc[150::5, 1] = "west"
Y = np.where(TABLE["size"] + (TABLE.region == "north") + RNG.normal(size=ROWS) > 0.5, "up", "down")
MODEL = jd.Softmax(0.8, gamma=0.01, threshold_eta=0.1)
NEW = pandas.DataFrame(
    {"price": [1002, None], "region": ["west", "moon"], "open": [True, False], "size": [0.5, -1]},
    index=["a", "b"],
)


def plain_softmax(inputs, scale):
    """The twin of `replay` for `TABLE`: the losses, and a function for new rows' probabilities."""

    def encode(table, mean, deviation):
        numbers = table[["price", "size"]].fillna(mean)
        if scale:
            numbers = (numbers - mean) / deviation
        words = {f"region={x}": table.region == x for x in ("north", "south", "west")}
        return numbers.fillna(0).assign(open=table.open, **words)[list(inputs)].to_numpy(float)

    so_far = TABLE[["price", "size"]].expanding()
    mean, deviation = so_far.mean(), so_far.std(ddof=0)
    W, theta, losses, N = np.zeros((2, len(inputs))), np.zeros(2), [], 4
    eta = float(MODEL.eta) if scale else 1e-6
    for x, is_told in zip(
        encode(TABLE, mean, deviation), Y[:, None] == ["down", "up"], strict=True
    ):
        p = softmax(W @ x - theta)
        losses.append(-np.log(p[is_told][0]))
        W = (1 - 0.01 / N) * W + eta / N * np.outer(is_told - p, x)
        theta -= 0.1 / N * (is_told - p)
    last = mean.iloc[-1], deviation.iloc[-1]
    return losses, lambda table: softmax(encode(table, *last) @ W.T - theta, axis=1)


@pytest.mark.parametrize("scale", [True, False])
def test_words_booleans_and_gaps_are_those_of_a_plain_loop(scale):
    model = MODEL if scale else MODEL.replace(eta=1e-6)
    found = jd.replay(model, TABLE, Y, scale=scale, test=(NEW, ["up", "up"]))
    losses, probabilities = plain_softmax(found.inputs, scale)
    np.testing.assert_allclose(found.losses, losses, atol=1e-10)
    chances = found.probabilities(NEW[NEW.columns[::-1]].assign(id=[1, 2]))
    np.testing.assert_allclose(chances, probabilities(NEW), atol=1e-10)
    assert (list(chances), list(chances.index)) == (["down", "up"], ["a", "b"])
    assert found.predict(NEW).to_dict() == chances.idxmax(axis=1).to_dict()
    assert found.test_error == np.mean(found.predict(NEW) != "up")


def test_the_result_says_what_became_of_each_column():
    found = jd.replay(MODEL, TABLE, Y)
    assert (found.N, found.W.shape, found.inputs[-1]) == (4, (2, 6), "region=west")
    assert found.treatment["price"] == "scaled, with the running mean in 4 gaps"
    assert "3 categories" in found.treatment["region"] and "2 gaps" in repr(found)
    assert "Softmax(eta=0.8, gamma=0.01, threshold_eta=0.1)" in repr(found)


@pytest.mark.parametrize(
    ("model", "delay"),
    [
        (MODEL, 0),
        slow(jd.Prototypes(0.3, labels=(0, 1, 1), optimizer=jd.Averaging(2)), 3),
        slow(MODEL.replace(optimizer=jd.Optax(optax.adagrad)), 0),
    ],
    ids=["softmax", "prototypes", "adagrad"],
)
def test_a_category_that_comes_later_changes_nothing_before_it(model, delay, tmp_path):
    whole = jd.replay(model, TABLE, Y, delay=delay)
    jd.save(jd.replay(model, TABLE[:140], Y[:140], delay=delay), tmp_path / "first.nc")
    first = jd.load(tmp_path / "first.nc")
    second = jd.replay(model, TABLE[140:], Y[140:], start=first)
    assert (first.W.shape[1], second.inputs) == (5, whole.inputs)
    np.testing.assert_allclose(np.append(first.losses, second.losses), whole.losses, atol=1e-12)
    np.testing.assert_allclose(second.W, whole.W, atol=1e-12)
    np.testing.assert_array_equal(second.running_baselines, whole.running_baselines[140:])
    jd.save(second, tmp_path / "second.nc")
    assert jd.load(tmp_path / "second.nc").predict(TABLE).equals(whole.predict(TABLE))


@pytest.mark.parametrize("wrap", [lambda f: f, slow(jax.jit)], ids=["plain", "traced"])
def test_a_row_that_is_visited_later_does_not_choose_the_random_start(wrap):
    model, rows = jd.Prototypes(0.3), np.arange(195, 100, -1)
    assert TABLE.region.iloc[rows[0]] != TABLE.region.iloc[0]
    found, expected = (
        wrap(lambda x: jd.replay(model, TABLE, Y, rows=x))(rows),
        jd.replay(model, TABLE.iloc[rows], Y[rows]),
    )
    np.testing.assert_array_equal(found.predictions, expected.predictions)
    order = list(map(found.inputs.index, expected.inputs))
    np.testing.assert_allclose(found.W[:, order], expected.W, atol=1e-12)


def test_other_containers_give_the_same_numbers():
    expected = jd.replay(MODEL, TABLE, Y).losses
    arrow = pyarrow.Table.from_pandas(TABLE, preserve_index=False)
    tables = TABLE.convert_dtypes(), TABLE.astype({"region": "category"}), TABLE.to_numpy(), arrow
    for table in tables:
        np.testing.assert_array_equal(jd.replay(MODEL, table, Y).losses, expected)
    assert jd.replay(MODEL, arrow, pyarrow.array(Y)).columns == tuple(TABLE)


@pytest.mark.slow
def test_a_sweep_and_a_gradient_take_such_columns():
    grid = jd.sweep(jd.replay, MODEL, {"eta": [0.2, 0.8]}, X=TABLE, y=Y, keep_rows=False)
    assert grid.loss[1] == approx(jd.replay(MODEL, TABLE, Y).loss, rel=1e-10)
    assert grid.measure == "share of wrong labels"
    numbers = TABLE[["price", "size"]].to_numpy()
    traced = jax.jit(lambda X: jd.replay(MODEL, X, Y).probabilities(X[50:52]))(numbers)
    expected = jd.replay(MODEL, numbers, Y).probabilities(numbers[50:52])
    np.testing.assert_allclose(traced, expected, atol=1e-10)


def test_all_unusable_columns_are_refused_in_one_message():
    days = pandas.date_range("2026-01-01", periods=ROWS)
    table = TABLE.assign(
        day=days,
        month=days.strftime("%d.%m.%Y")[np.arange(ROWS) // 30 * 30],
        id=[f"A{i}" for i in range(ROWS)],
        rooms=[*np.arange(ROWS - 1) % 3, "many"],
        age=np.resize(["10-19", "20-29", "May"], ROWS),
    )
    with pytest.raises(ValueError) as refusal:
        jd.replay(MODEL, table, Y)
    for words in "'day' holds dates", "'id' has 200 different", "row 398 has 'many'":
        assert words in str(refusal.value)
    assert "X.drop(columns=['day', 'month', 'id', 'rooms'])" in str(refusal.value)


def test_a_later_table_must_keep_its_columns_kinds():
    found = jd.replay(MODEL, TABLE, Y)
    for table, message in [
        (NEW.assign(region=[1, 2]), "another type"),
        (NEW.assign(price=["7", "?"]), "row 'b' has '?'"),
        (NEW.assign(open=[0, 2]), "has held True and False"),
        (NEW[NEW.columns[::-1]][:0], "one or more examples"),
        (NEW.drop(columns="size"), "lacks columns that were learnt from: 'size'"),
    ]:
        with pytest.raises(ValueError, match=message):
            found.predict(table)
    with pytest.raises(ValueError, match="column 'copy' of X is that target"):
        jd.replay(MODEL, TABLE.assign(copy=Y), Y)


def test_the_limit_on_categories_counts_all_that_are_learnt_and_no_others():
    found, rows = jd.replay(MODEL, TABLE, Y), np.zeros(1200, int)
    strangers = TABLE.iloc[rows].assign(region=[f"shop {i}" for i in range(len(rows))])
    assert found.probabilities(strangers).equals(found.probabilities(strangers.assign(region=None)))
    with pytest.raises(ValueError, match="1,001 different values so far"):
        jd.replay(MODEL, strangers[:998], Y[rows][:998], start=found)


def test_a_category_that_a_file_holds_as_text_is_known_again(tmp_path):
    table = TABLE.assign(region=TABLE.region.factorize()[0] / decimal.Decimal(2))
    jd.save(found := jd.replay(MODEL, table.astype({"region": "category"}), Y), tmp_path / "x.nc")
    assert jd.load(tmp_path / "x.nc").probabilities(table).equals(found.probabilities(table))


@pytest.mark.slow
def test_an_optimiser_that_would_notice_later_categories_is_refused():
    with pytest.raises(ValueError, match="categories that are still to come"):
        jd.replay(MODEL.replace(optimizer=optax.clip_by_block_rms(0.1)), TABLE, Y)


class Colour(enum.Enum):
    RED = 2
    BLUE = 1


@pytest.mark.parametrize(
    "labels",
    [
        [datetime.date(2026, 1, 2), datetime.date(2026, 3, 4)],
        list(pandas.to_datetime(["2026-01-02 03:04", "2026-05-06 07:08"]).tz_localize("CET")),
        [b"\x00a\x00", b"\xff"],
        [Colour.RED, Colour.BLUE],
        [False, True],
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_come_back_from_a_file_as_they_went_in(labels, tmp_path):
    y, expected = [labels[x == "up"] for x in Y.tolist()], jd.replay(MODEL, TABLE, Y).predict(TABLE)
    jd.save(found := jd.replay(MODEL, TABLE, y), tmp_path / "x.nc")
    loaded, stored = jd.load(tmp_path / "x.nc"), [getattr(x, "name", x) for x in labels]
    assert [(x, type(x)) for x in loaded.labels] == [(x, type(x)) for x in stored]
    for result, each in (found, labels), (loaded, stored):
        assert result.predict(TABLE).tolist() == [each[x == "up"] for x in expected]
    assert jd.replay(MODEL, TABLE, y, start=loaded).ok
    named = jd.replay(MODEL, TABLE, y, labels=labels, start=loaded)
    assert named.labels == tuple(labels)
    with pytest.raises(ValueError, match="can go on only with those"):
        jd.replay(MODEL, TABLE, y, labels=labels[::-1], start=loaded)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([3, 10]), [3, 10]),
        (np.array([False, True]), [False, True]),
        (np.array([0, 10**9], "M8[ns]"), list(pandas.to_datetime([0, 1], unit="s"))),
    ],
    ids=["integers", "booleans", "times"],
)
def test_labels_of_numpys_types_stay_numbers_or_dates(labels, expected, tmp_path):
    y = np.fromiter(labels[1 * (Y == "up")], object)
    for named in None, labels:
        jd.save(jd.replay(MODEL, TABLE, y, labels=named), tmp_path / "x.nc")
        assert list(jd.load(tmp_path / "x.nc").labels) == expected


class Shifted(jd.AbstractModel):
    shift: float = 0.0

    def start(self):
        return jd.State([[0]], [[0]])

    def predict(self, example, state, alpha):
        return example.h[0] + self.shift + alpha

    def loss(self, example, state, alpha):
        return (example.target - self.predict(example, state, alpha)) ** 2

    def step(self, example, state, alpha):
        return jd.Step(a=jnp.zeros(1))


@pytest.mark.slow
def test_a_loaded_learner_of_a_users_predicts_with_its_saved_numbers(tmp_path):
    jd.save(jd.replay(Shifted(1, shift=3), TABLE, np.arange(ROWS)), file := tmp_path / "x.nc")
    with pytest.raises(TypeError, match="model=YourLearner"):
        jd.load(file).predict(NEW)
    with pytest.raises(ValueError, match="model must be the learner of this result"):
        jd.load(file).predict(NEW, model=MODEL)
    expected = [3 + ROWS / 4] * 2
    assert jd.load(file).predict(NEW, model=Shifted(9)).tolist() == expected
    assert jd.load(file, model=Shifted).predict(NEW).tolist() == expected


@pytest.mark.parametrize(
    "model",
    [
        slow(jd.SCM(lambda alpha: 0.1, dropout=0.2, readout_eta=0.1, optimizer=jd.Averaging(3))),
        rare(jd.LVQ(0.3)),
    ],
    ids=["SCM", "LVQ"],
)
def test_a_prediction_is_what_a_replay_would_answer_next(model, tmp_path):
    X, y = np.random.default_rng(1).normal(size=(ROWS, 4)), 1 * (Y == "up")
    jd.save(found := jd.replay(model, X, y, scale=False), tmp_path / "x.nc")
    answers = [jd.replay(model, [x], y[:1], start=found).predictions[0] for x in X[:20]]
    np.testing.assert_allclose(jd.load(tmp_path / "x.nc").predict(X[:20]), answers, atol=1e-12)


@pytest.mark.slow
def test_softmax_takes_its_number_of_labels_from_y():
    y = np.array(list("abcde"))[np.arange(ROWS) % 5]
    found = jd.replay(MODEL, TABLE, y)
    assert found.loss == jd.replay(MODEL.replace(clusters=range(5)), TABLE, y).loss
    assert jd.replay(MODEL, TABLE[:2], y[:2], start=found).W.shape == (5, 6)
    assert list(found.probabilities(NEW)) == list("abcde")


def test_a_divergence_names_the_column_that_woke_up():
    table = TABLE.assign(size=TABLE["size"].where(np.arange(ROWS) >= 150, 0))
    table.iloc[150:, 3] = 2.0 ** np.arange(50)
    model = jd.SCM(0.5, K=1, M=1, activation="linear")
    with pytest.warns(RuntimeWarning, match=r"Column 'size' lies 12 standard deviations .* row 1"):
        lost = jd.replay(model, table, Y == "up")
    with pytest.raises(ValueError, match="ended as diverged"):
        lost.predict(NEW)
    assert "half the mean squared error" in repr(jd.replay(model, TABLE, Y == "up"))


def test_a_loaded_subclass_of_softmax_takes_its_labels_again(tmp_path):
    class Mine(jd.Softmax):
        pass

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 4)), rng.integers(3, size=200)
    jd.save(found := jd.replay(Mine(0.5), X, y), file := tmp_path / "mine.nc")
    for code in Mine, Mine(1.0):
        np.testing.assert_array_equal(jd.load(file).predict(X, model=code), found.predict(X))
