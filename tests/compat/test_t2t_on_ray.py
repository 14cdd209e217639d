import pytest
import ray

from raypack.compat.t2t import pack_dataset


@pytest.mark.long
def test_a_ray_dataset_packs_as_a_list_does(cluster):
    examples = [{"inputs": [number + 1] * (number % 5), "targets": [7] * (1 + number % 3)} for number in range(30)]
    packed = pack_dataset(ray.data.from_items(examples, override_num_blocks=1), 8, use_custom_ops=True)
    assert isinstance(packed, ray.data.Dataset)
    rows, expected = (
        [{key: list(ids) for key, ids in row.items()} for row in rows]
        for rows in (packed.take_all(), pack_dataset(examples, 8, use_custom_ops=True))
    )
    assert rows == expected
    assert 1 < len(rows) < len(examples)
