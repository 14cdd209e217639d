"""`where` compares values, never their spellings, and `max_length` drops as `min_length` does."""

import csv
import json
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack.errors import ConfigError, InputError
from tests.samples import run
from tests.select.jobs import job, written

EAST = timezone(timedelta(hours=9))
TIMES = [
    datetime(2024, 1, 30, 10, tzinfo=UTC),
    datetime(2024, 2, 1, 5, tzinfo=EAST),
    datetime(2024, 2, 1, 10, tzinfo=UTC),
]
DAYS = [date(2023, 12, 31), date(2024, 1, 31), date(2024, 2, 1)]
SCORES = [0.1, 0.7, 0.9]


def save_in_every_format(values, kind=None):
    records = [{"ids": [number, 1], "x": value} for number, value in enumerate(values)]
    column = pa.array(values) if kind is None else pa.array(values).cast(kind)
    pq.write_table(pa.table({"ids": [record["ids"] for record in records], "x": column}), "in.parquet")
    with open("in.jsonl", "w") as file:
        for record in records:
            print(
                json.dumps(record, default=lambda own: float(own) if type(own) is Decimal else own.isoformat()),
                file=file,
            )
    with open("in.csv", "w") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    return "in.parquet", "in.jsonl", "in.csv"


def kept(paths, condition, **source):
    run(job(source={"paths": paths, "where": ["x", *condition], **source}, chunk_mb=1), overwrite=True)
    return [ids[0] for ids in written()]


@pytest.mark.parametrize(
    ("values", "kind", "condition", "numbers"),
    [
        (SCORES, pa.float32(), [">=", 0.7], [1, 2]),
        (SCORES, pa.float32(), ["in", [0.1, 0.7, 1e300]], [0, 1]),
        (SCORES, pa.float16(), ["<=", 0.7], [0, 1]),
        ([Decimal(str(score)) for score in SCORES], None, ["<=", 0.7], [0, 1]),
        ([2**53, 2**53 + 1], None, ["!=", 2**53], [1]),
        (TIMES, None, ["<=", "2024-01-31"], [0, 1]),
        (TIMES, pa.timestamp("ns", "Asia/Tokyo"), ["==", "2024-01-31"], [1]),
        (TIMES, None, [">", "2024-01-31T21:00:00+01:00"], [2]),
        (TIMES, None, [">=", datetime(2024, 1, 31, 20)], [1, 2]),
        (DAYS, None, ["not in", ["2023", "2024-02"]], [1]),
        (DAYS, None, ["<", "2024-01-31 00:01"], [0, 1]),
        (DAYS, None, [">", date(2024, 1, 31)], [2]),
        (["en", None, "de"], None, ["!=", "en"], [2]),
        (["en", None, "de"], None, ["in", ["de", None]], [1, 2]),
        (["en", "fr", "de"], None, ["<", "f"], [0, 2]),
        (["9", "10", "007"], None, [">", "8"], [0, 1]),
        (["007", "7", "May 2024"], None, ["in", ["007", "1984"]], [0]),
        ([0, 1, 1], None, ["==", True], [1, 2]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_format_gives_the_same_answer(place, values, kind, condition, numbers):
    for name in save_in_every_format(values, kind):
        assert kept(name, condition) == numbers, name


def test_a_float32_keeps_its_type_beside_other_files_and_with_a_default(place):
    names = save_in_every_format([0.1, 0.7, None], pa.float32())
    assert kept(list(names[:2]), [">=", 0.7], defaults={"x": 0.7}) == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        (["3/31/2019", "1/31/2024"], "%m/%d/%Y"),
        (["31 Mar 2019", "31 Jan 2024"], "%d %b %Y"),
        ([20190331, 20240131], "%Y%m%d"),
    ],
)
def test_dates_in_another_spelling_are_bad_records_until_their_format_is_given(place, values, pattern):
    for name in save_in_every_format(values):
        with pytest.raises(InputError, match=r"(line|row) \d: input\.where cannot compare 'x'.*input\.date_format"):
            kept(name, [">=", "2024-01-15"])
        assert kept(name, [">=", "2024-01-15"], date_format=pattern) == [1]
        assert kept(name, ["==", str(values[0])], date_format=pattern) == [0]


@pytest.mark.parametrize(
    ("values", "condition"),
    [
        (["1/31/2024"], ["==", "2024-01-31"]),
        (["soon"], ["<", "2024-01-31"]),
        (DAYS, [">", 2020]),
        (DAYS, [">", "2024/1"]),
        (DAYS, ["!=", "1/31/2024"]),
        (["a"], [">", "3"]),
    ],
)
def test_what_cannot_be_compared_is_a_bad_record_in_every_format(place, values, condition):
    for name in save_in_every_format(values):
        with pytest.raises(InputError, match="cannot compare 'x'"):
            kept(name, condition)


def test_an_ambiguous_date_or_a_malformed_format_in_the_config_is_refused(place):
    name = save_in_every_format(DAYS)[0]
    with pytest.raises(ConfigError, match=r"'1/2/2024', which could mean several dates.*input\.date_format"):
        kept(name, [">", "1/2/2024"])
    with pytest.raises(ConfigError, match=r"input\.date_format: expected a pattern"):
        kept(name, [">", "2024"], date_format="MM/DD/YYYY")


def test_max_length_drops_before_too_long_can_fail_and_also_in_a_dataset_as_input(place):
    records = [{"ids": [1] * length} for length in (2, 3, 4, 5, 40)]
    counts = run(job(records, fields={"ids": {"kind": "tokens", "min_length": 3, "max_length": 4}}))["counts"]
    assert list(map(len, written())) == [3, 4] and counts["records_dropped"] == {"too_short": 1, "too_long": 2}
    run({"input": {"dataset": "out"}, "fields": {"ids": {"max_length": 3}}, "output": {"path": "again"}})
    assert written("again") == [[1, 1, 1]]
    with pytest.raises(ConfigError, match="max_length is below min_length"):
        run(job(fields={"ids": {"kind": "tokens", "min_length": 3, "max_length": 2}}))
