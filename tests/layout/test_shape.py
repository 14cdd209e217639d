import pytest

from raypack.core.field import Field
from raypack.errors import ConfigError
from tests.layout.jobs import job

TEXT = Field("text", 128)
PAD = {"mode": "pad"}


@pytest.mark.parametrize(
    ("layout", "bucket", "widths", "pad_to"),
    [
        ({}, None, (), "length"),
        (PAD, {"max_tokens": 100}, (), "longest"),
        (PAD, {"batch_size": 4, "boundaries": [32, 64]}, (32, 64, 128), "longest"),
        (PAD | {"pad_to": "length"}, {"batch_size": 4, "boundaries": [32, 128, 500]}, (32, 128), "length"),
        ({}, {"max_tokens": 128}, (32, 128), "length"),
        ({"pad_multiple": 48}, {"max_tokens": 128}, (48, 128), "length"),
    ],
)
def test_auto_settings_are_decided(layout, bucket, widths, pad_to):
    shape, _ = job(TEXT, layout=layout, bucket=bucket)
    assert (shape.bucket_widths, shape.pad_to, shape.bucketed) == (widths, pad_to, bucket is not None)


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        (
            [TEXT],
            {"bucket": {"boundaries": [32, 64], "batch_size": [8, 4]}},
            r"2 sizes for 3 buckets \(1-32, 33-64, 65-128",
        ),
        ([TEXT], {"bucket": {"max_tokens": 127}}, "127 is less than one row of 128"),
        ([TEXT], {"bucket": {"max_tokens": 127}, "layout": PAD | {"pad_to": "length"}}, "less than one row"),
        ([TEXT], {"bucket": {"max_tokens": 7}, "layout": PAD | {"pad_multiple": 8}}, "pad_multiple"),
        ([Field("text", 1, too_long="truncate", end_marker=(2,))], {}, "only a marker"),
    ],
)
def test_what_cannot_work_is_refused(fields, settings, message):
    with pytest.raises(ConfigError, match=message):
        job(*fields, **settings)
