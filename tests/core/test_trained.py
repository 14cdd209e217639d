import pyarrow as pa
import pytest

from raypack.core.field import Field
from raypack.core.trained import trained_tokens

TABLE = pa.table(
    {
        "input_ids": [[1, 5, -100, 1, 6], [7, -100, 8]],
        "labels": [[1, 5, -100, -100, 6], [-100, -100, 8]],
        "seq_lengths": [[3, 0, 2], [3]],
        "example_offsets": [[0, 0, 0], [3]],
    }
)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"role": "causal"}, [3, 2]),
        ({"role": "causal", "masked": True}, [2, 1]),
        ({"role": "encoder"}, [0, 0]),
        ({"role": "decoder"}, [5, 3]),
        ({"role": "decoder", "start_marker": (1,)}, [3, 3]),
        ({"role": "decoder", "masked": True}, [3, 1]),
        ({"role": "tags"}, [4, 2]),
        ({"role": "tags", "start_marker": (1,)}, [2, 2]),
    ],
)
def test_counts_follow_the_role(settings, expected):
    field = Field("text", 8, **settings)
    assert trained_tokens(field, TABLE).tolist() == expected
    assert trained_tokens(field, TABLE.slice(1)).tolist() == expected[1:]
    assert trained_tokens(field, TABLE.slice(2)).tolist() == []
