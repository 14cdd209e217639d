"""jobs/titan.py, with stand-ins for the two classes that it imports from torchtitan."""

import runpy
import sys
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import pytest

from tests.samples import ROOT, id_lists, ids_job, run


class BaseDataLoader:
    @dataclass(kw_only=True, slots=True)
    class Config:
        max_num_documents: int | None = None
        num_mtp_layers: int = 0


@pytest.fixture
def titan_loader(monkeypatch):
    names = SimpleNamespace(BaseDataLoader=BaseDataLoader, TokenizedTrainingMicrobatch=SimpleNamespace)
    for module in ("loader", "types"):
        monkeypatch.setitem(sys.modules, f"torchtitan.components.data.{module}", names)
    kind = runpy.run_path(str(ROOT / "jobs/titan.py"))["RaypackDataLoader"]
    sizes = {"dp_world_size": 1, "dp_rank": 0, "max_context_length": 32, "num_tokens_per_microbatch": 64}
    return lambda data, cap: kind(kind.Config(data=str(data), max_num_documents=cap), **sizes)


def write(folder, **layout):
    folder.mkdir(exist_ok=True)
    run(ids_job(folder, id_lists(40, longest=9), layout={"length": 32} | layout))
    return folder / "out"


@pytest.mark.parametrize("layout", [{}, {"max_segments": 4}])
def test_data_that_may_break_the_cap_on_documents_is_refused_at_the_start(tmp_path, titan_loader, layout):
    with pytest.raises(ValueError, match=r"layout\.max_segments: N.*N = 3"):
        titan_loader(write(tmp_path, **layout), cap=7)


def test_every_source_of_a_mixture_must_keep_the_cap(tmp_path, titan_loader):
    sources = f"a: {{path: {write(tmp_path / 'a', max_segments=2)}}}, b: {{path: {write(tmp_path / 'b')}}}"
    (tmp_path / "mix.yaml").write_text(f"sources: {{{sources}}}")
    with pytest.raises(ValueError, match="max_num_documents is 7"):
        titan_loader(tmp_path / "mix.yaml", cap=7)


def test_any_data_suits_a_recipe_without_a_cap(tmp_path, titan_loader):
    assert next(iter(titan_loader(write(tmp_path), cap=None))).input.shape == (64,)


@pytest.mark.parametrize(
    "layout", [{}, {"segment_multiple": 4}, {"pad_side": "left"}, {"mode": "pad", "pad_to": "length"}]
)
def test_micro_batches_keep_the_caps_on_documents_and_on_runs_of_padding(tmp_path, titan_loader, layout):
    data = write(tmp_path, **layout | ({} if "mode" in layout else {"max_segments": 3}))
    documents = 0
    for batch in islice(titan_loader(data, cap=6), 20):
        starts = batch.positions == 0
        assert (starts & ~batch.padding_mask).sum() <= 6 and (starts & batch.padding_mask).sum() <= 2
        assert (batch.positions.diff() == 1)[~starts[1:]].all() and (batch.labels[starts.roll(-1)] == -100).all()
        documents += (starts & ~batch.padding_mask).sum()
    assert documents >= 40
