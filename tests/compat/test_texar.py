import pytest
import torch

from raypack.compat.texar import Batch, MonoTextData, MultiAlignedData, PairedTextData, ScalarData, Vocab


@pytest.fixture
def text(write):
    return lambda lines, **hparams: {"files": write(lines), "vocab_file": write("abc")} | hparams


def words(*lengths):
    return [" ".join("a" * length) for length in lengths]


def only(data_class, **hparams):
    (batch,) = data_class(hparams | {"shuffle": False})
    return batch


def test_a_batch_merges_its_fields():
    batch = Batch(3, {"a": 1}, b=2)
    assert (len(batch), batch.a, batch["b"], dict(batch.items())) == (3, 1, 2, {"a": 1, "b": 2})
    assert not hasattr(batch, "c")


def test_buckets_emit_when_full_and_leftovers_come_last(text):
    hparams = {"dataset": text(words(0, 3, 1, 2, 0, 4), max_seq_length=9), "shuffle": False}
    hparams |= {"bucket_boundaries": [3, 5], "bucket_batch_sizes": [3, 2, 1]}
    batches = list(MonoTextData(hparams))
    assert [batch.length.tolist() for batch in batches] == [[5], [3, 4], [6], [2, 2]]
    assert [batch.text_ids.shape[1] for batch in batches] == [5, 4, 6, 2]

    hparams["allow_smaller_final_batch"] = False
    with pytest.raises(ValueError, match="must be equal"):
        MonoTextData(hparams)
    with pytest.raises(ValueError, match="need 3 bucket_batch_sizes"):
        MonoTextData(hparams | {"bucket_batch_sizes": [2, 2]})
    assert [len(batch) for batch in MonoTextData(hparams | {"bucket_batch_sizes": None, "batch_size": 2})] == [2, 2, 2]
    assert not list(MonoTextData(hparams | {"bucket_batch_sizes": None, "batch_size": 3}))


def test_pairs_are_bucketed_by_the_longer_side_and_aligned_data_by_its_first_text(text):
    sides = [text(words(1, 1, 1), data_name="x"), text(words(1, 6, 1), data_name="y")]
    hparams = {"shuffle": False, "bucket_boundaries": [5]}
    paired = PairedTextData(hparams | {"source_dataset": sides[0], "target_dataset": sides[1]})
    assert [batch.y_length.tolist() for batch in paired] == [[3, 3], [8]]
    assert [batch.y_length.tolist() for batch in MultiAlignedData(hparams | {"datasets": sides})] == [[3, 8, 3]]


def test_each_epoch_is_a_new_order_of_every_example(write):
    hparams = {"dataset": {"files": [write(range(20)), write(range(20, 50))]}, "batch_size": 8, "seed": 1}
    data = ScalarData(hparams)
    first, second, again = (
        torch.cat([batch.data for batch in epoch]).tolist() for epoch in (data, data, ScalarData(hparams))
    )
    assert sorted(first) == sorted(second) == list(range(50))
    assert again == first != second


def test_a_delimiter_applies_everywhere_and_leaves_no_newline(text):
    side = text(["a|b c\r", ""], delimiter="|", bos_token=None, eos_token="")
    assert only(MonoTextData, dataset=side).text == [["a", "b c"], ["", ""]]
    assert only(PairedTextData, source_dataset=side, target_dataset=side).target_text_ids.tolist() == [[4, 3], [0, 0]]


def test_transformations_follow_the_markers(text):
    batch = only(MonoTextData, dataset=text(["a b"], other_transformations=[lambda tokens: tokens[::-1]]))
    assert batch.text_ids.tolist() == [[2, 5, 4, 1]]


def test_a_target_can_share_the_sources_vocabulary_and_markers(text, write):
    target = {"files": write(["c"]), "vocab_share": True, "processing_share": True}
    batch = only(PairedTextData, source_dataset=text(["a"], eos_token="</s>"), target_dataset=target)
    assert (batch.target_text, batch.target_text_ids.tolist()) == ([["c", "</s>"]], [[6, 2]])


def test_aligned_scalars_and_records_take_any_name_and_follow_a_discard(text, write):
    records = {"records": [{"v": [1.5]}, {"v": [2.5]}], "feature_original_types": {"v": ["float32", "FixedLenFeature"]}}
    datasets = [
        text(words(3, 1), max_seq_length=2, length_filter_mode="discard"),
        {"files": write([0.5, 0.25]), "data_type": "float", "data_name": "weight"},
        records | {"data_type": "record", "data_name": "extra"},
    ]
    data = MultiAlignedData({"datasets": datasets})
    (batch,) = data
    assert (batch.weight.tolist(), batch.extra_v.tolist(), data.discarded) == ([0.25], [[2.5]], 1)


def test_tensors_go_to_the_datasets_device(text):
    (batch,) = MonoTextData({"dataset": text(["a"])}, device="meta")
    assert batch.text_ids.is_meta
    assert batch.length.is_meta


def test_mistakes_are_refused_with_their_place(text, write):
    with pytest.raises(ValueError, match=r"these have \[2, 1\]"):
        PairedTextData({"source_dataset": text("ab"), "target_dataset": text("a")})
    with pytest.raises(ValueError, match="two fields are named text"):
        MultiAlignedData({"datasets": [text("a"), text("b")]})
    with pytest.raises(ValueError, match="line 3: 'a' is there twice"):
        Vocab(write("aba"))
    with pytest.raises(ValueError, match="line 1: '<EOS>' is a special token"):
        Vocab(write(["<EOS>"]))
    with pytest.raises(ValueError, match="line 2: 'x' is no int32"):
        ScalarData({"dataset": {"files": write("1x")}})
    with pytest.raises(ValueError, match="Did you mean max_seq_length"):
        MonoTextData({"dataset": text("a", max_seq_len=3)})
