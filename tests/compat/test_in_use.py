import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from raypack.compat import bandit_nmt, claf, paccmann, t2t, texar
from raypack.config import Config
from tests.compat.test_reference_cases import encoded

ROWS = [[4 + number] * (1 + number % 3) for number in range(6)]
TENSORS = [torch.tensor(row) for row in ROWS]


def prepared(samples):
    return paccmann.packed_sequential_data_preparation(paccmann.collate_fn(samples), device="cpu")


def padded(collator, rows):
    return collator({"words": rows}, {"length": [len(row) for row in rows]})


def packed(rows):
    ids, _ = texar.padded_batch(rows)
    return t2t.pack_sequences2(ids, ids, 4, 4)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize("name", ["paccmann", "claf", "claf labels", "texar", "bandit_nmt", "t2t"])
def test_collators_give_the_same_batches_in_dataloader_workers(name, write):
    text = texar.MonoTextData({"dataset": {"files": write(["a", "b a", "c"] * 2), "vocab_file": write("ab")}})
    pairs = bandit_nmt.Dataset({"src": TENSORS, "tgt": TENSORS, "pos": range(6)}, 3, False)
    data, size, collate = {
        "paccmann": (TENSORS, 3, prepared),
        "claf": (ROWS, 3, partial(padded, claf.PadCollator())),
        "claf labels": (ROWS, 3, partial(padded, claf.FeatLabelPadCollator())),
        "texar": (text, 3, text.collate),
        "bandit_nmt": (pairs, None, None),
        "t2t": (ROWS, 3, packed),
    }[name]
    here, in_workers = (
        [
            encoded(vars(batch) if isinstance(batch, claf.Batch) else batch)
            for batch in DataLoader(data, size, collate_fn=collate, num_workers=workers)
        ]
        for workers in (0, 2)
    )
    assert in_workers == here
    assert len(here) == 2


def test_the_drop_ins_load_no_ray():
    code = (
        "import sys; from raypack.compat import bandit_nmt, claf, paccmann, t2t, texar; sys.exit('ray' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_documented_yaml_is_valid():
    page = (Path(__file__).parents[2] / "docs" / "drop-ins.md").read_text()
    configs = [Config(**yaml.safe_load(block)) for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]
    assert len(configs) == 5
