import datetime
import json

import pyarrow as pa
import pytest

from raypack.errors import ConfigError, InputError
from tests.tokenize.support import Stage


def stage_for(sample, format="jsonl", dtype="auto"):
    fields = {"ids": {"kind": "tokens"}, "x": {"kind": "value", "dtype": dtype}}
    return Stage({"ids": [[1]] * len(sample), "x": sample}, input={"paths": "data", "format": format}, fields=fields)


def carry(stage, column, **options):
    return stage(ids=[[1]] * len(column), x=column, **options)


@pytest.mark.parametrize(
    ("format", "dtype", "column", "kind", "values"),
    [
        ("jsonl", "auto", [1, None], pa.int64(), [1, None]),
        ("jsonl", "auto", [1, 0.5], pa.float64(), [1.0, 0.5]),
        ("jsonl", "auto", [True, False], pa.bool_(), [True, False]),
        ("jsonl", "auto", ["12", "2024-01-01", ""], pa.string(), ["12", "2024-01-01", ""]),
        ("jsonl", "auto", ["12", "13"], pa.string(), ["12", "13"]),
        ("jsonl", "auto", [{"a": 1}, 2], pa.string(), ['{"a": 1}', "2"]),
        ("jsonl", "auto", [[1, 2.5], None], pa.list_(pa.float64(), 2), [[1.0, 2.5], None]),
        ("jsonl", "auto", [[1, 2], [3]], pa.list_(pa.int64()), [[1, 2], [3]]),
        ("jsonl", "auto", [["a"], ["b"]], pa.list_(pa.string()), [["a"], ["b"]]),
        ("jsonl", "float32", [[1, 2]], pa.list_(pa.float32(), 2), [[1.0, 2.0]]),
        ("csv", "auto", ["1", "", " -2"], pa.int64(), [1, None, -2]),
        ("csv", "auto", ["1", "-0.5", "1e3"], pa.float64(), [1.0, -0.5, 1000.0]),
        ("csv", "auto", ["007", "8"], pa.string(), ["007", "8"]),
        ("csv", "auto", ["1.50", "NA", "b"], pa.string(), ["1.50", "NA", "b"]),
        ("csv", "auto", ["1" * 25], pa.string(), ["1" * 25]),
        ("csv", "auto", ["True", "false"], pa.bool_(), [True, False]),
        ("csv", "auto", ["[1, 2]"], pa.list_(pa.int64(), 2), [[1, 2]]),
        ("csv", "string", ["1", "[1]"], pa.string(), ["1", "[1]"]),
        ("csv", "int32", ["007", "2.0"], pa.int32(), [7, 2]),
        ("csv", "bool", ["", ""], pa.bool_(), [None, None]),
        ("parquet", "auto", pa.array([1], pa.int8()), pa.int8(), [1]),
        ("parquet", "auto", pa.array(["a"]).dictionary_encode(), pa.string(), ["a"]),
        ("parquet", "auto", pa.array([datetime.date(2024, 1, 1)]), pa.date32(), [datetime.date(2024, 1, 1)]),
        ("parquet", "auto", pa.array([[0.5]], pa.list_(pa.float32())), pa.list_(pa.float32(), 1), [[0.5]]),
        ("parquet", "float32", pa.array([1, 2]), pa.float32(), [1.0, 2.0]),
    ],
)
def test_values_keep_or_get_their_type(format, dtype, column, kind, values):
    stage = stage_for(column, format, dtype)
    carried = carry(stage, column).values["x"]
    assert (stage.tokenizing.value_types["x"], carried.type, carried.to_pylist()) == (kind, kind, values)


def test_a_later_chunk_gets_the_first_ones_type():
    stage = stage_for([0.5])
    assert [carry(stage, column).values["x"].type for column in ([1], [None], pa.array([2]), [])] == [pa.float64()] * 4


@pytest.mark.parametrize(
    ("sample", "dtype", "later"),
    [
        ([1], "auto", [0.5]),
        ([1], "auto", ["many"]),
        ([1], "auto", [float("nan")]),
        ([1], "int32", [2**31]),
        ([1], "float32", [1e300]),
        ([True], "auto", [2]),
        (["a"], "auto", ["\ud800"]),
        ([[1, 2]], "auto", [[1, 2, 3]]),
        ([[1, 2]], "auto", pa.array([[1]])),
    ],
)
def test_a_value_that_does_not_fit_is_a_bad_record(sample, dtype, later):
    stage = stage_for(sample, dtype=dtype)
    with pytest.raises(InputError, match=r"example 0: field x is .*fields\.x\.dtype"):
        carry(stage, later)
    assert len(carry(stage, later, skip_bad=True).values["x"]) == 0


def test_a_code_in_a_later_chunk_does_not_lose_its_zeros():
    with pytest.raises(InputError, match=r"'007'.*fields\.x\.dtype"):
        carry(stage_for(["12"], "csv"), ["007"])


def test_a_sample_without_values_asks_for_a_dtype():
    with pytest.raises(ConfigError, match=r"fields\.x\.dtype"):
        stage_for([None])


@pytest.mark.parametrize(
    ("format", "dtype", "column", "named"),
    [
        ("csv", "auto", ["1.5", "n/a"], "'n/a'"),
        ("csv", "auto", ["1,5", "2,25"], "'1,5'"),
        ("jsonl", "auto", [1.5, "2"], "'2'"),
        ("csv", "string", ["1.5", "n/a"], None),
        ("csv", "auto", ["pos", "neg"], None),
        ("csv", "auto", ["17", "18", "007", "a3-f"], None),
    ],
)
def test_numbers_do_not_become_strings_in_silence(format, dtype, column, named):
    if named:
        with pytest.raises(InputError, match=f"{named} is not read as one.*dtype: string"):
            stage_for(column, format, dtype)
    else:
        assert stage_for(column, format, dtype).tokenizing.value_types["x"] == pa.string()


def test_an_empty_input_is_named_as_the_cause():
    with pytest.raises(InputError, match="no record is left"):
        stage_for([])


@pytest.mark.parametrize("name", ["data.tsv", "data.tab"])
def test_numbers_are_found_under_each_extension_of_a_format(name, tmp_path, cli):
    (tmp_path / name).write_text("ids\tx\n4 5\t7\n")
    (tmp_path / "job.yaml").write_text("fields: {ids: {kind: tokens}, x: {kind: value}}")
    _, rows, _ = cli("preview", tmp_path / "job.yaml", f"input.paths={tmp_path / name}", "--json")
    assert json.loads(rows)["x"] == [7]
