"""From a table's cells to a model: what each column becomes, the task, prediction and export."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import houses, images, write
from scipy import sparse
from sklearn import datasets

import gpubp
from gpubp.tabular import holdout
from gpubp.tabular.columns import encoder
from gpubp.tabular.columns.dates import read_dates
from gpubp.tabular.columns.numbers import read_numbers
from gpubp.tabular.readers.frames import from_frame
from gpubp.tabular.target import infer_task

duckdb = pytest.importorskip("duckdb")  # `pytest -m gpu` collects this file, and runs without it

HOUSES = houses()


def train(*arguments, **settings):
    return gpubp.train(*arguments, **{"verbose": False, "device": "cpu"} | settings)


def cells(values):
    return from_frame({"column": values}).columns["column"]


def uses(model):
    return {column.name: column.detail if column.use == "left out" else column.use for column in model.report.columns}


@pytest.fixture(scope="module")
def prices():
    return train(HOUSES, "price")


@pytest.fixture(scope="module")
def sizes():
    return train(HOUSES, "size")


@pytest.mark.parametrize(
    ("words", "values"),
    [
        (["1,234.5", "12", "1,000,000", "-3e2"], [1234.5, 12, 1e6, -300]),
        (["1.234,5", "0,25", "1.000"], [1234.5, 0.25, 1000]),
        (["1 234", "1'234.5", "12,34,567"], [1234, 1234.5, 1234567]),
        (["$3.50", "-$2", "($1,200.00)", "7", "$8.75"], [3.5, -2, -1200, 7, 8.75]),
        (["45%", "12 %", "3-", "NA", "?", ""], [45, 12, -3, np.nan, np.nan, np.nan]),
        (["12 kg", "3kg", "900 g", "heavy", "1e999"], [12, 3, np.nan, np.nan, np.nan]),
    ],
)
def test_numbers_as_people_write_them(words, values):
    np.testing.assert_array_equal(read_numbers("x", cells(words)).values, values)


@pytest.mark.parametrize(
    ("word", "moment"),
    [
        ("2024-03-15", "2024-03-15"),
        ("2024/3/5 7:08", "2024-03-05T07:08"),
        ("2024-03-15T10:20:30.5Z", "2024-03-15T10:20:30.5"),
        ("2024-03-15 10:20:30+05:30", "2024-03-15T04:50:30"),
        ("15/03/2024 12:05 AM", "2024-03-15T00:05"),
        ("March 15, 2024, 1:05 pm", "2024-03-15T13:05"),
        ("05.03.24", "2024-03-05"),
        ("Friday, March 15, 2024", "2024-03-15"),
        ("Fri, 15 Mar 2024 10:20:30 +0100", "2024-03-15T09:20:30"),
        ("18:30", "1970-01-01T18:30"),
    ],
)
def test_dates_as_people_write_them(word, moment):
    days = (datetime.fromisoformat(moment) - datetime(1970, 1, 1)).total_seconds() / 86400
    assert read_dates("x", cells([word])).values[0] == pytest.approx(days, abs=1e-9)


def test_what_is_ambiguous_is_not_guessed():
    with pytest.raises(ValueError, match=r"'1,234' could be 1234 or 1\.234"):
        read_numbers("x", cells(["1,234", "5,678"]))
    with pytest.raises(ValueError, match="dates='day-first'"):
        read_dates("x", cells(["01/02/1970"]))
    assert read_dates("x", cells(["01/02/1970"]), "day-first").values == [31]
    assert read_dates("x", cells(["01/02/1970"]), "month-first").values == [1]


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("y", ["a", "b", "c"] * 20, "classification"),
        ("y", [-1, 1] * 30, "classification"),
        ("y", list(range(10)) * 20, "classification"),
        ("label", [3, 7, 12] * 20, "classification"),
        ("quality", [0, 1, 2] * 20, "regression"),
        ("y", np.repeat([3, 4, 5, 6, 7, 8], [10, 53, 681, 638, 199, 18]), "regression"),
        ("y", np.repeat(range(1, 8), [5, 60, 200, 400, 220, 50, 9]), "regression"),
        ("y", [0.5, 1.5, 2.25] * 20, "regression"),
        ("y", [*range(100), "unknown"], "regression"),
    ],
)
def test_the_task_is_inferred(name, values, task):
    assert infer_task(name, cells(values), labelled=False)[0] == task


def test_each_column_gets_its_use(prices):
    assert uses(prices) == {
        "id": "identifier",
        "area": "number",
        "rooms": "number",
        "slope": "number",
        "district": "category",
        "sold": "date",
        "remark": "free text",
        "size": "category",
    }
    forced = train(HOUSES, "price", ignore="area", categories=["rooms"], numbers="id", epochs=1)
    assert uses(forced) == uses(prices) | {"area": "as asked", "rooms": "category", "id": "number"}


@pytest.mark.parametrize(
    ("name", "values", "use"),
    [
        ("customer", np.arange(240), "identifier"),
        ("customerId", np.random.default_rng(0).permutation(240) * 7, "identifier"),
        ("wealth", np.random.default_rng(0).permutation(240), "number"),
        ("age", np.arange(240), "number"),
        ("of month", np.arange(240) % 30, "number"),
        ("zip", 10_000 + np.arange(240) % 7, "category"),
    ],
)
@pytest.mark.filterwarnings("ignore:on the test rows")
def test_whole_numbers_may_be_identifiers_or_codes(name, values, use):
    assert uses(train({name: values} | HOUSES, epochs=1))[name] == use


def test_the_default_recipe_learns(prices, sizes):
    fresh = houses(seed=1)
    assert (prices.task, sizes.task) == ("regression", "classification")
    assert prices.evaluate(fresh).r2 > 0.97
    assert np.mean(sizes.predict(fresh) == fresh["size"]) > 0.9


@pytest.mark.parametrize(("name", "least"), [("breast_cancer", 0.95), ("wine", 0.93), ("diabetes", 0.35)])
def test_real_tables(name, least):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    model = train(frame[frame.index % 5 != 4], "target", test=frame[frame.index % 5 == 4])
    assert next(iter(model.report.score.to_dict().values())) > least


def test_a_stray_cell_is_named_and_leaves_a_column_of_numbers():
    with pytest.warns(UserWarning, match="'area'.*'about 50' in row 3"):
        model = train(HOUSES | {"area": [60, 70, "about 50", *HOUSES["area"][3:]]}, "price")
    assert uses(model)["area"] == "number"


@pytest.mark.filterwarnings("ignore:column 'district' has 1 new", "ignore:on the test rows")
def test_held_out_rows_have_no_say_in_the_model(prices):
    held_out = holdout.split(np.arange(240), None, 0.2, 0)[1]
    frame = pd.DataFrame(HOUSES)
    frame.loc[held_out, ["area", "district", "price"]] = [1e9, "Moon", -5.0]
    np.testing.assert_array_equal(train(frame, "price").predict(HOUSES), prices.predict(HOUSES))


def test_evaluation_counts_only_rows_that_were_not_trained_on(prices):
    shuffled = pd.DataFrame(HOUSES).sample(frac=1, random_state=0)
    assert prices.evaluate(shuffled).rows == 48
    assert prices.evaluate(HOUSES).r2 == prices.report.score.r2
    assert prices.evaluate(HOUSES, all_rows=True).rows == 240
    with pytest.raises(ValueError, match="trained on every one"):
        train(HOUSES, "price", holdout=0, epochs=1).evaluate(HOUSES)


@pytest.mark.parametrize("share", [0.1, 0.2, 1 / 3, 0.9])
def test_a_split_gives_each_class_its_share_and_keeps_one_of_each(share):
    classes = np.repeat(np.arange(4), [600, 297, 2, 1])
    kept, aside = holdout.split(np.arange(900), classes, share, 0)
    assert sorted([*kept, *aside]) == list(range(900))
    assert set(classes[kept]) == {0, 1, 2, 3}
    assert np.abs(np.bincount(classes[aside], minlength=4) - share * np.bincount(classes)).max() <= 1


def test_columns_match_by_name(prices):
    others = {name.upper(): HOUSES[name] for name in reversed(HOUSES) if name not in ("price", "id")}
    np.testing.assert_array_equal(prices.predict(others | {"more": HOUSES["id"]}), prices.predict(HOUSES))
    with pytest.raises(ValueError, match="lacks the column 'rooms'"):
        prices.predict({name: values for name, values in HOUSES.items() if name != "rooms"})


def test_new_and_empty_cells_are_predicted(prices):
    frame = pd.DataFrame(HOUSES).iloc[[0] * 4].reset_index(drop=True)
    frame["district"], frame["area"] = ["Moon", None, "Centre", " centre"], [90.0, 90.0, np.nan, np.nan]
    with pytest.warns(UserWarning, match="1 new value: 'Moon'"):
        new, empty, imputed, respelled = prices.predict(frame)
    median = next(feature.centre for feature in prices.encoder.features if feature.name == "area")
    assert new == empty
    assert imputed == respelled == pytest.approx(prices.predict(frame[2:3].assign(area=median))[0], rel=1e-6)
    assert prices.predict(frame[:0]).shape == (0,)


@pytest.mark.parametrize("labels", [(False, True), (-1, 1), (0.0, 2.0), ("007", "+1"), ("None", "no")])
def test_labels_come_back_as_they_were_given(labels, tmp_path):
    given = [labels[area > 115] for area in HOUSES["area"]]
    train({"area": HOUSES["area"], "y": given}).save(tmp_path / "m")
    model = gpubp.Predictor.load(tmp_path / "m", "cpu")
    predicted = model.predict({"area": [30, 200]}).tolist()
    assert [(type(label), label) for label in predicted] == [(type(label), label) for label in labels]
    shares = model.predict_proba({"area": [30, 200]})
    assert model.classes[shares.argmax(axis=1)].tolist() == predicted
    np.testing.assert_allclose(shares.sum(axis=1), 1, rtol=1e-6)


def test_a_data_frame_of_typed_columns_equals_plain_lists(prices):
    frame = pd.DataFrame(HOUSES).astype({"district": "category", "rooms": "Int64", "sold": "datetime64[s]"})
    np.testing.assert_array_equal(train(frame, "price").predict(frame), prices.predict(HOUSES))


def test_constant_huge_and_tiny_columns():
    x = np.random.default_rng(0).normal(size=(4, 400))
    columns = {"huge": x[0] * 1e300, "tiny": x[1] * 1e-300, "far": x[2] + 1e12, "flat": 0 * x[3], "none": np.nan * x[3]}
    columns["extreme"] = np.sign(x[3]) * 1e308
    model = train(columns | {"y": 1e200 * x[:3].sum(axis=0)})
    assert (uses(model)["flat"], uses(model)["none"]) == ("constant", "empty")
    assert model.report.score.r2 > 0.95


def test_a_sparse_encoding_holds_the_dense_one(monkeypatch):
    table = from_frame({"town": [f"t{row % 25}" for row in range(100)], "x": [1, 0] * 50, "y": range(100)})
    fitted, _, values = encoder.TableEncoder.fitted(table, "y", np.arange(100), {}, True)
    dense = fitted.matrix(values)
    monkeypatch.setattr(encoder, "_DENSE_VALUES", 0)
    np.testing.assert_array_equal(fitted.matrix(values).toarray(), dense)


def test_arrays_dense_and_sparse():
    x, y = images()
    assert train((x, y)).report.score.accuracy == 1
    bright = sparse.coo_array(x.reshape(300, 16) > 150)
    assert train((bright, y)).predict(bright).tolist() == y.tolist()


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"x": [], "y": []}, {}, "has 0 rows"),
        ({"x": [1], "y": [2]}, {}, "has 1 row"),
        ({"x": [1, 2, 3], "y": [2, 2, 2]}, {}, "only the class"),
        ({"x": [1, 1, 1], "y": [1, 2, 2]}, {}, "no column to learn"),
        (HOUSES, {"target": "prize"}, "the columns are 'id'"),
        (HOUSES, {"target": "remark"}, "240 different values"),
        (HOUSES, {"target": "size", "task": "regression"}, "should hold numbers"),
        (HOUSES, {"cost": "hinge"}, "does not suit regression"),
        ((np.array([[1, 2], [3, np.inf], [5, 6]]), [0, 1, 0]), {}, "infinity in row 1"),
        ((np.array([[1, 2], [3, 1e300], [5, 6]]), [0, 1, 0]), {}, "column 1 .* too large"),
    ],
)
def test_data_that_cannot_be_learned_is_refused(data, settings, message):
    with pytest.raises(ValueError, match=message):
        train(data, **settings)


def test_a_useless_model_is_not_passed_off_quietly():
    with pytest.warns(UserWarning, match="no better than"):
        train({"area": HOUSES["area"], "noise": np.random.default_rng(1).normal(size=240)})


def test_a_model_file_with_an_impossible_encoding_is_refused(prices, tmp_path):
    net = prices.attach()
    net.attachments["predictor"].description["inputs"]["features"][0]["scale"] = 0
    net.save(tmp_path / "m")
    with pytest.raises(ValueError, match=r"damaged: .* 'area'"):
        gpubp.Predictor.load(tmp_path / "m")


def run_onnx(model, feeds):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    onnx.checker.check_model(proto := model.to_onnx(), full_check=True)
    assert json.loads({entry.key: entry.value for entry in proto.metadata_props}["target"])["task"] == model.task
    session = runtime.InferenceSession(proto.SerializeToString())
    return session.run(None, {end.name: feeds[end.name] for end in session.get_inputs()})


@pytest.mark.filterwarnings("ignore:column 'district' has 1 new")
@pytest.mark.parametrize("target", ["price", "size"])
def test_onnx_takes_a_tables_own_columns(target):
    frame = pd.DataFrame(HOUSES).rename(columns={"slope": "output", "rooms": "label"})
    frame.loc[::9, ["area", "district"]] = [np.nan, ""]
    model = train(frame, target)
    frame.loc[1, ["area", "district", "output", "sold"]] = [1e30, "Moon", np.nan, "1960-02-03"]
    feeds = {name: frame[name].to_numpy(object if frame[name].dtype.kind == "O" else float) for name in frame}
    output, *label = run_onnx(model, feeds | {"sold": feeds["sold"].astype("M8[D]").astype(float)})
    if target == "price":
        np.testing.assert_allclose(output[:, 0], model.predict(frame), rtol=1e-5)
    else:
        np.testing.assert_allclose(output, model.predict_proba(frame), atol=1e-5)
        assert label[0].tolist() == model.predict(frame).tolist()


def test_onnx_takes_raw_pixels(tmp_path):
    x, y = images()
    feeds = {"input": x.reshape(300, 16).astype(np.float32)}
    assert run_onnx(train((x, y + 1)), feeds)[1].tolist() == (y + 1).tolist()
    gpubp.Network([16, 1], cost="cross_entropy", device="cpu").save(tmp_path / "m")
    plain = gpubp.Predictor.load(tmp_path / "m", "cpu")
    assert run_onnx(plain, feeds)[1].tolist() == plain.predict(x).tolist()


@pytest.mark.filterwarnings("ignore:on the test rows")
def test_resuming_never_scores_rows_that_may_have_been_trained_on():
    frame = pd.DataFrame(houses(300))
    model = train(frame[:200], epochs=1)
    model = train(frame, resume=model, epochs=1)
    assert model.report.score.rows == 40 + 20
    model = train(frame[::-1], resume=model, epochs=1)
    assert (model.report.score.rows, model.evaluate(frame[:200]).rows) == (60, 40)
    with pytest.warns(UserWarning, match="any of 99 rows that it does not recognise"):
        model = train(frame.drop(250), resume=model, epochs=1)
    assert model.report.score.rows == 40
    with pytest.warns(UserWarning, match="any of 299 rows that it does not recognise"):
        model = train(frame[1:], resume=model, epochs=1)
    assert model.report.score is None
    for rows in (frame[1:], frame[:200], frame):
        with pytest.raises(ValueError, match="trained on every one"):
            model.evaluate(rows)


@pytest.mark.filterwarnings("ignore:on the test rows")
def test_an_integer_is_a_columns_label_before_it_is_a_position():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)), columns=[1, 2, -1, 3])
    model = train(frame, 1, ignore=2, epochs=1)
    assert (model.target.name, uses(model)) == ("1", {"2": "as asked", "-1": "number", "3": "number"})
    assert train(frame, epochs=1).target.name == "3"


@pytest.mark.parametrize("years", [range(1967, 1971), range(1925, 2006), range(1995, 2041), (1970, 2024)])
def test_two_digit_years_stay_together(years):
    short, full = (cells([f"15/03/{str(year)[cut:]}" for year in years]) for cut in (2, 0))
    np.testing.assert_array_equal(read_dates("x", short).values, read_dates("x", full).values)


def test_two_digit_years_keep_their_century_at_prediction():
    model = train({"born": [f"15/03/{year}" for year in range(25, 95)], "y": np.arange(70) / 2})
    assert model.predict({"born": ["15/03/26"]}) == model.predict({"born": ["1926-03-15"]})


@pytest.mark.parametrize(
    ("spell", "cause"),
    [
        (lambda n: f"{n} g" if n % 2 else f"{n / 1000} kg", "mixed units"),
        (lambda n: f"{n}K" if n % 4 else f"{n / 100}M", "mixed units"),
        (lambda n: f"{30 + n // 60}:{n % 60:02}", "durations"),
    ],
)
def test_quantities_that_cannot_be_read_are_named_as_such(spell, cause):
    with pytest.warns(UserWarning, match=f"'x' is not read as numbers, since it has {cause}"):
        model = train({"x": list(map(spell, range(240)))} | HOUSES)
    assert uses(model)["x"].startswith(cause)


def saved(columns, form, folder):
    if form == "csv":
        return write(folder / "t.csv", columns)
    if form == "parquet":
        duckdb.from_df(pd.DataFrame(columns).convert_dtypes()).write_parquet(str(folder / "t.parquet"))
        return folder / "t.parquet"
    return pd.DataFrame(columns) if form == "frame" else columns


@pytest.mark.parametrize("form", ["lists", "frame", "csv", "parquet"])
@pytest.mark.parametrize(
    ("codes", "asked"),
    [
        (("250.1", "250.10", "250.2"), ["store_id"]),
        (("01", "1", "X"), []),
        (("1E2", "10E1", "5X"), []),
        ((2**60 + 1, 2**60 + 2, 2**60 + 3), []),
    ],
)
@pytest.mark.filterwarnings("ignore:column 'store_id' is mostly numbers")
def test_codes_that_differ_stay_apart(codes, asked, form, tmp_path):
    data = saved({"store_id": list(codes) * 30, "y": list(codes) * 30}, form, tmp_path)
    model = train(data, task="classification", categories=asked)
    assert list(map(str, model.predict(data))) == list(map(str, codes)) * 30
    assert model.evaluate(data).rows == model.report.score.rows


@pytest.mark.filterwarnings("ignore:left out 1 row")
def test_long_integers_stay_exact_beside_a_gap_and_in_an_array():
    labels, x = [2**60 + 1, 2**60 + 2], np.arange(9.0) % 2
    assert train(pd.DataFrame({"x": x, "y": pd.array([*labels * 4, None])})).classes.tolist() == labels
    assert train((x[:8, None], np.array(labels * 4))).classes.tolist() == labels


def test_a_category_that_is_spelled_anew_goes_by_its_value():
    model = train({"code": ["01234", "2.50", "X"] * 20, "y": ["a", "b", "c"] * 20})
    assert model.predict({"code": [1234, 2.5]}).tolist() == ["a", "b"]


@pytest.mark.filterwarnings("ignore:left out")
def test_na_can_be_a_class(tmp_path):
    columns = {"x": [0, 1, 2, 3] * 20, "y": ["AS", "EU", "NA", None] * 20}
    frame, path = pd.DataFrame(columns), write(tmp_path / "t.csv", columns)
    for model in (train(frame), train(path, categories="y"), train((frame[["x"]].to_numpy(), frame["y"]))):
        assert model.classes.tolist() == ["AS", "EU", "NA"]
        assert (model.evaluate(path, all_rows=True).rows, model.report.score.accuracy) == (60, 1)
    with pytest.warns(UserWarning, match="'NA' means an empty cell; if it is a class, give categories='y'"):
        assert train(path).classes.tolist() == ["AS", "EU"]


def test_a_table_model_of_format_version_1_still_predicts_what_it_did():
    model = gpubp.Predictor.load(Path(__file__).with_name("table-version-1.safetensors"), "cpu")
    new = {
        "area": ["55.5", ""],
        "rooms": [2, 6],
        "slope": [0.1, -1.0],
        "district": ["Süd", "elsewhere"],
        "sold": ["2021-03-04", "2020-07-01"],
        "size": ["small", "large"],
    }
    assert model.predict(new) == pytest.approx([290637.056, 338698.659], abs=1e-3)
    assert model.evaluate(HOUSES).rows == 48  # it knows which rows it was trained on


def test_the_users_order_of_dates_wins_over_the_models():
    days = [(1 + row % 9, 1 + row % 7) for row in range(60)]
    table = {"day": [f"{day}/{month}/2024" for day, month in days], "y": np.linspace(0, 1, 60)}
    model = train(table, dates="day-first", holdout=0)
    swapped = {"day": [f"{month}/{day}/2024" for day, month in days]}
    np.testing.assert_array_equal(model.predict(swapped, dates="month-first"), model.predict(table))


def test_a_frame_paired_with_none_does_not_learn_its_last_column():
    with pytest.raises(ValueError, match="has inputs, but no targets"):
        train(({"x": range(20), "y": range(20)}, None))
