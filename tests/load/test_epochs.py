"""Loops that frameworks write: exactly len() batches, workers, and ranks that start late."""

import contextlib
from itertools import islice
from unittest import mock

import pytest
import torch

import raypack
from raypack.errors import ConfigError
from raypack.load import ranks
from raypack.load.cuda_sync import CudaStreamSync
from tests.load.steps import through_checkpoint
from tests.samples import id_lists, ids_job, run, run_as_format_1


@pytest.fixture(scope="module", params=[run, run_as_format_1])
def data(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    request.param(ids_job(folder, id_lists(30), layout={"mode": "pad", "length": 32}))
    return folder / "out"


def ids_of(batches):
    return [batch["example_ids"].tolist() for batch in batches]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"micro_batch_size": 2}], ids=str)
@pytest.mark.parametrize("held", [False, True])
def test_exactly_len_batches_give_the_epochs_of_a_whole_loop(data, options, held):
    whole, exact = (raypack.Loader(data, global_batch_size=4, **options) for _ in range(2))
    loops = []
    for _ in range(3):
        loops = [*loops, iter(exact)] if held else [exact]
        assert ids_of(islice(loops[-1], len(exact))) == ids_of(whole) != []
    exact.set_epoch(3)
    assert exact.state_dict() == whole.state_dict()


def test_a_run_resumed_at_any_step_trains_no_extra_epoch(data):
    def train(loader, states):
        while loader.epoch < 2:
            for batch in islice(loader, len(loader)):
                states.append(loader.state_dict())
                yield batch

    states = []
    whole = ids_of(train(raypack.Loader(data, global_batch_size=8), states))
    assert len(whole) == 8
    for done, state in enumerate(states, 1):
        loader = raypack.Loader(data, global_batch_size=8)
        loader.load_state_dict(through_checkpoint(state, loader))
        assert ids_of(train(loader, [])) == whole[done:]


def test_a_loop_left_at_its_last_step_saves_that_step(data):
    loader = raypack.Loader(data, global_batch_size=8)
    assert len(list(islice(loader, 4))) == 4
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (0, 4)
    loader.set_epoch(0)
    assert (list(loader), loader.epoch) == ([], 1)


def test_an_evaluation_starts_afresh_only_when_asked(data):
    whole = ids_of(raypack.Loader(data, global_batch_size=8, evaluate=True))
    for restart in (False, True):
        loader = raypack.Loader(data, global_batch_size=8, evaluate=True, restart=restart)
        assert ids_of(islice(loader, 2)) == whole[:2]
        assert ids_of(loader) == (whole if restart else whole[2:])
    with pytest.raises(ConfigError, match="evaluate=True"):
        raypack.Loader(data, global_batch_size=8, restart=True)


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (batch["example_ids"].flatten().tolist() for batch in self.make())


@pytest.mark.filterwarnings("ignore")
def test_a_data_loader_cannot_repeat_the_rows(data):
    def through_workers(make):
        return [row for rows in torch.utils.data.DataLoader(Wrapper(make), None, num_workers=2) for row in rows]

    def own_share():
        return raypack.Loader(data, global_batch_size=6, dp_rank=torch.utils.data.get_worker_info().id, dp_size=2)

    loader = raypack.Loader(data, global_batch_size=6)
    with pytest.raises(ConfigError, match=r"raypack\.Rows"):
        next(iter(torch.utils.data.DataLoader(loader)))
    for make in (lambda: loader, lambda: raypack.Loader(data, global_batch_size=6)):
        batches = iter(torch.utils.data.DataLoader(Wrapper(make), None, num_workers=2))
        with pytest.raises(ConfigError, match="num_workers=0"):
            next(batches)
        batches._shutdown_workers()  # left to the garbage collector, each would take five seconds
    assert sorted(through_workers(own_share)) == list(range(30))


def test_processes_cannot_all_be_rank_0(data, monkeypatch):
    early, alone = (raypack.Loader(data, global_batch_size=8, **given) for given in ({}, {"dp_rank": 0, "dp_size": 1}))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="RANK is not set"):
        raypack.Loader(data, global_batch_size=8)
    monkeypatch.setattr(ranks, "current_world", lambda: ranks.World(0, 2))
    with pytest.raises(ConfigError, match="train_dataloader"):
        next(iter(early))
    assert len(list(alone)) == 4


def test_the_trainers_stream_waits_for_each_batch_and_keeps_its_memory():
    column = mock.Mock(torch.Tensor, is_cpu=False)
    with contextlib.ExitStack() as stack:
        own, set_stream, _, current = (
            stack.enter_context(mock.patch.object(torch.cuda, name))
            for name in ("Stream", "set_stream", "set_device", "current_stream")
        )
        cuda_sync = CudaStreamSync(torch.device("cuda", 1))
        cuda_sync.enter_thread()
        cuda_sync.receive({"input_ids": column, "last_in_step": torch.tensor(True)}, cuda_sync.made())
    set_stream.assert_called_once_with(own())
    current().wait_event.assert_called_once_with(own().record_event())
    column.record_stream.assert_called_once_with(current())
