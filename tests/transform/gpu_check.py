"""`make gpu-check`: runs raypack's CUDA path on a GPU, compares it with the CPU, and times it.

It needs torch, NumPy and pyarrow, and neither Ray nor pytest. Each check imports what else it needs, and is skipped if
that is missing. `--device cpu` runs the same code on the CPU, which says nothing about a GPU.
"""

import argparse
import contextlib
import faulthandler
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch

import raypack

MOST_SECONDS = 450
STORED = Path(__file__).parents[1] / "store/version_2"
BUSY_CYCLES = 10**7  # some milliseconds, by which one stream falls behind the other


class NeedsGpu(Exception):
    """The check has no meaning on the CPU."""


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()


def keep_busy(device):
    if device.type == "cuda":
        torch.cuda._sleep(BUSY_CYCLES)


def timed(job, device):
    """The job's result, and its milliseconds."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start, result = time.perf_counter(), job()
    wait()
    return result, 1000 * (time.perf_counter() - start)


def assert_same_batches(batches, expected, device):
    assert expected and all(batch["input_ids"].device.type == device.type for batch in batches)
    torch.testing.assert_close(batches, expected, atol=0, rtol=0, check_device=False)


def transform_equals_the_cpu(device):
    from raypack.transform.tensors import Transform
    from tests.transform import tables

    for make in (tables.packed, tables.bucketed, tables.masked, tables.spans):
        for settings in tables.SETTINGS:
            shape, table = make(**settings)
            cpu, own = Transform(shape, 5, "cpu"), Transform(shape, 5, device)
            assert own.table(table, epoch=2) == cpu.table(table, epoch=2), (make.__name__, settings)
            batches, expected = tables.several(own, table), tables.several(cpu, table)
            assert_same_batches(batches, expected, device)
            if make is not tables.masked:  # packed rows of an encoder need the model
                inputs = [list(map(raypack.model_inputs, each)) for each in (batches, expected)]
                for got, wanted in zip(*inputs, strict=True):
                    assert got["labels"].tolist() == wanted["labels"].tolist()


def making_a_batch_never_waits(device):
    from raypack.transform.tensors import Transform
    from tests.transform import tables

    if device.type != "cuda":
        raise NeedsGpu
    shape, table = tables.packed()
    transform = Transform(shape, 0, device)
    transform.batch(table)
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        assert raypack.model_inputs(transform.batch(table))["labels"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def stream_handover(device):
    """A slow maker shows a trainer that does not wait. A slow trainer shows memory that is used again too early."""
    from raypack.load.cuda_sync import CudaStreamSync
    from raypack.load.prefetch import prefetched

    def make(cuda_sync, slow):
        cuda_sync.enter_thread()
        for number in range(40):
            if slow:
                keep_busy(device)
            yield {"ids": torch.full((2**18,), number, device=device)}, cuda_sync.made()

    for slow_maker in (True, False):
        cuda_sync, sums = CudaStreamSync(device), []
        with own_stream(device):
            for batch, made in prefetched(make(cuda_sync, slow_maker), 2):
                cuda_sync.receive(batch, made)
                if not slow_maker:
                    keep_busy(device)
                sums.append(batch["ids"].sum())
            assert list(map(int, sums)) == [number * 2**18 for number in range(40)]


def loader_equals_the_cpu(device):
    for name, options in {"texts": {"global_batch_size": 4, "micro_batch_size": 2}, "buckets": {}}.items():
        expected = list(raypack.Loader(STORED / name, device="cpu", **options))
        with own_stream(device):
            batches = []
            for batch in raypack.Loader(STORED / name, device=device, **options):
                keep_busy(device)
                batches.append({key: column.clone() for key, column in batch.items()})
            assert_same_batches(batches, expected, device)


def packed_loss_in_bf16(device, attention="sdpa"):
    """Compares each token's loss with that of its example alone, for bf16 weights and for float32 under autocast."""
    import transformers

    from raypack.transform.tensors import Transform
    from tests.transform.rows import compact_table, one_field, random_rows

    shape, rows = one_field(length=128), random_rows(4, 128, longest=40)
    batch = Transform(shape, 0, device).batch(compact_table(shape, rows))
    examples = [torch.tensor([ids], device=device) for row in rows for ids in row]
    sizes = {"vocab_size": 50, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}

    def token_losses(logits, labels):
        losses = torch.nn.functional.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:], reduction="none")
        return losses[labels[:, 1:] != -100]

    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(intermediate_size=128, initializer_range=0.1, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=torch.bfloat16
        )
        model.to(device, dtype)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.float32):
            inputs, trial_time = timed(lambda model=model: raypack.model_inputs(batch, model=model), device)
            output, forward_time = timed(lambda model=model, inputs=inputs: model(**inputs), device)
            with torch.no_grad():
                alone = torch.cat([token_losses(model(ids).logits, ids) for ids in examples])
        output.loss.backward()
        error = float((token_losses(output.logits.detach(), inputs["labels"]) - alone).abs().mean())
        print(f"  {dtype} weights: trial {trial_time:.0f} ms, first forward {forward_time:.0f} ms, error {error:.1e}")
        assert error < 0.1, "the examples see each other"  # that gives 0.75, and the CPU's rounding 0.001
        assert abs(output.loss.item() - alone.mean().item()) < 0.02
        assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())


def packed_loss_with_flash_attention(device):
    import flash_attn  # noqa: F401

    if device.type != "cuda":
        raise NeedsGpu
    packed_loss_in_bf16(device, "flash_attention_2")


def trial_refuses_a_leak_in_bf16(device):
    import transformers

    from raypack.integrations.transformers.trial import requirements_of

    torch.manual_seed(0)
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=50, hidden_size=64, n_layer=2, n_head=2))
    requirements_of(model.to(device, torch.bfloat16), "right")
    try:
        requirements_of(model, "packed")
    except raypack.RaypackError:
        return
    raise AssertionError("Bloom lets packed examples see each other, and the trial passed it")


def transform_timings(device):
    from benchmarks.transform import report

    report(most_tokens=5_000_000)


CHECKS = [
    transform_equals_the_cpu,
    making_a_batch_never_waits,
    stream_handover,
    loader_equals_the_cpu,
    packed_loss_in_bf16,
    packed_loss_with_flash_attention,
    trial_refuses_a_leak_in_bf16,
    transform_timings,
]


def outcome(check, device):
    """Its word, and the rest of its line."""
    try:
        return "passed", f"in {timed(lambda: check(device), device)[1] / 1000:.1f} s"
    except NeedsGpu:
        return "skipped", "since it needs a GPU"
    except Exception as error:
        package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        if package not in ("", "raypack", "tests", "benchmarks"):
            return "skipped", f"for want of the package {package}"
        traceback.print_exc(file=sys.stdout)
        return "failed", f"with {type(error).__name__}"


def run(checks, device):
    """Whether none failed, and not all were skipped."""
    words = []
    for check in checks:
        word, rest = outcome(check, device)
        print(f"{check.__name__.replace('_', ' ')}: {word} {rest}", flush=True)
        words.append(word)
    print(", ".join(f"{words.count(word)} {word}" for word in ("passed", "failed", "skipped")) + ".")
    return "passed" in words and "failed" not in words


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = torch.device(parser.parse_args(arguments).device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"This check needs a GPU, and torch {torch.__version__} in {sys.executable} finds no CUDA device.")
        device = torch.device("cuda", torch.cuda.current_device())
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU only'}")
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)  # a stream that hangs shows where
    sys.exit(not run(CHECKS, device))


if __name__ == "__main__":
    main()
