"""The `raypack` command. Each command imports what it needs, so that those without Ray start quickly."""

import atexit
import gc
import json
import logging
import os
import signal
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from raypack.core.wording import amount
from raypack.errors import ConfigError, DatasetError, RaypackError

app = typer.Typer(
    help="Raw text to training batches on Ray.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="The job's YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as layout.length=4096.")]
Directory = Annotated[str, typer.Argument(metavar="DIR", help="A dataset's folder or URI.")]

PREVIEW_CHARACTERS = 200
MOST_PROBLEMS = 20


class ExportFormat(StrEnum):
    megatron = "megatron"


@app.command()
def run(
    config: ConfigFile,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh. Removes only raypack's files.")] = False,
) -> None:
    """Write the dataset. A rerun finishes or repairs it."""
    from raypack.config import load_config

    started, job = time.monotonic(), load_config(config, overrides or [])
    from raypack import pipeline
    from raypack.report import terminal
    from raypack.store.manifest import StoredDataset

    pipeline.run(job, overwrite=overwrite)
    terminal.show_summary(StoredDataset(str(job.output.path)))
    terminal.say(f"Done in {time.monotonic() - started:.1f} s.")


@app.command()
def preview(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Rows as they would be stored, one a line.")] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="Estimate pad, bucket and pack at several lengths.")
    ] = False,
) -> None:
    """Check the config and show the first rows, without Ray."""
    from raypack.config import load_config
    from raypack.job.announce import announce
    from raypack.job.prepare import prepare
    from raypack.pipeline import preview as first
    from raypack.report import terminal
    from raypack.report.decode import segments

    job, plan = prepare(load_config(config, overrides or []))
    announce(job, plan)
    if compare:
        records, estimates = first.compare(job, plan)
        if as_json:
            return _print_lines([estimate._asdict() for estimate in estimates])
        return terminal.show_estimates(records, estimates)
    made, sampled = first.preview(job, plan, exact=as_json)
    made.origin.log_findings(set())
    if as_json:
        return _print_lines(made.table.slice(0, rows).to_pylist())
    for number in range(min(rows, len(made.table))):
        row = segments(made.table.slice(number, 1), job.shape, job.tokenizing.tokenizers, job.config.seed)
        places = made.origin.locate([segment.example_id for segment in row])
        terminal.show_row(number, row, places, job.shape, PREVIEW_CHARACTERS)
    terminal.show_legend(job.shape, "special_text" in made.origin.notices)
    terminal.say(f"The {'start of the ' if sampled else ''}first chunk gives {amount(len(made.table), 'row')}:")
    terminal.show_account(made.origin.counts)
    terminal.show_dropped(made.origin)


@app.command()
def inspect(
    data: Annotated[
        str, typer.Argument(metavar="DIR_OR_MIXTURE", help="A dataset's folder, or a mixture's YAML file.")
    ],
    row: Annotated[int | None, typer.Option(help="Show this row, decoded, with its source records.")] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A Loader's state, or a checkpoint: list a step's records.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="With --state: which state, if the checkpoint has several.")] = None,
    step: Annotated[int | None, typer.Option(help="With --state: this step of its epoch, not the next.")] = None,
    run_step: Annotated[int | None, typer.Option(min=0, help="With --state: this step of the whole run.")] = None,
    text: Annotated[bool, typer.Option("--text", help="With --state: show each record's text.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="The manifest, plan, row or records as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
) -> None:
    """Show a dataset's account or one row, a mixture's plan, or the records of a training step."""
    from raypack.train.sources import as_mixture

    if state is not None:
        if row is not None or html:
            raise ConfigError("--state lists a step's records, and goes with neither --row nor --html.")
        return _inspect_step(data, state, key, step, run_step, text, as_json)
    for option, value in {"--step": step, "--run-step": run_step, "--key": key, "--text": text or None}.items():
        if value is not None:
            raise ConfigError(f"{option} needs --state PATH: a step's rows follow from the run's seed and batch size.")
    if as_mixture(data) is None:
        return _inspect_dataset(data, row, as_json, html)
    if row is not None:
        raise ConfigError("--row needs one dataset's folder. For a mixture's rows, give --state FILE.")
    _inspect_mixture(data, as_json, html)


def _inspect_step(
    data: str, state: Path, key: str | None, step: int | None, run_step: int | None, text: bool, as_json: bool
) -> None:
    from raypack.report import terminal
    from raypack.train.checkpoints import read_state
    from raypack.train.lookup import step_records

    if step is not None and run_step is not None:
        raise ConfigError("Give --step, which counts within the state's epoch, or --run-step, but not both.")
    wanted = step if run_step is None else run_step
    epoch, step, records = step_records(data, read_state(state, key), wanted, run_step is not None, text)
    _print_lines(records) if as_json else terminal.show_step(epoch, step, records)


def _inspect_mixture(path: str, as_json: bool, html: Path | None) -> None:
    from raypack.files import redact
    from raypack.report import terminal
    from raypack.train.recipe import describe_plan
    from raypack.train.sources import Sources

    plan = describe_plan(Sources.without_transform(path))
    if html:
        from raypack.report.page import render_plan

        _write_page(html, render_plan(redact(path), plan))
    print(json.dumps(plan, indent=1)) if as_json else terminal.show_plan(redact(path), plan)


def _write_page(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"--html: cannot write {path}: {error.strerror}.") from None
    logging.getLogger("raypack").info("Wrote %s", path)


def _inspect_dataset(directory: str, row: int | None, as_json: bool, html: Path | None) -> None:
    from raypack.core.compact import as_compact
    from raypack.job.stored import read_inputs, tokenizers_of
    from raypack.read import Inputs, locate
    from raypack.report import figures, terminal
    from raypack.report.decode import segments
    from raypack.store.manifest import StoredDataset, read_manifest

    dataset = StoredDataset(directory)
    if html:
        from raypack.report.page import render_page

        _write_page(html, render_page(dataset))
    if row is not None:
        stored = dataset.row(row)
        decoded = segments(as_compact(stored, dataset.shape), dataset.shape, tokenizers_of(dataset), dataset.seed)
        inputs = read_inputs(dataset.folder) or Inputs([], [])
        places = locate(inputs, [segment.example_id for segment in decoded])
        if as_json:
            about = [place._asdict() | {"text": segment.texts} for place, segment in zip(places, decoded, strict=True)]
            return _print_lines([stored.to_pylist()[0] | {"segments": about}])
        terminal.show_row(row, decoded, places, dataset.shape, None)
        terminal.show_legend(dataset.shape, "special_text" in dataset.counts.warnings)
    elif as_json:
        print(
            json.dumps(
                (read_manifest(dataset.folder) or {}) | {"fill": figures.fill(*dataset.counts.fields.values())},
                indent=1,
            )
        )
    else:
        terminal.show_summary(dataset)
        terminal.show_details(dataset)


@app.command()
def verify(
    directory: Directory,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Also compare packed and unpacked loss.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows the model is run on.")] = 8,
) -> None:
    """Check a dataset's checksums and invariants."""
    from raypack.job.verify import problems
    from raypack.report.terminal import say
    from raypack.store.manifest import StoredDataset

    dataset = StoredDataset(directory)
    if found := list(problems(dataset)):
        more = [f"and {len(found) - MOST_PROBLEMS:,} more"] if len(found) > MOST_PROBLEMS else []
        lines = "".join(f"\n  {line}" for line in found[:MOST_PROBLEMS] + more)
        raise DatasetError(f"{dataset.folder} is damaged:{lines}\nRunning its job again repairs damaged shards.")
    shards, stored = amount(len(dataset.shards), "shard"), amount(dataset.counts.rows, "row")
    checksums = "matches its checksum" if len(dataset.shards) == 1 else "match their checksums"
    say(f"OK: {shards} {checksums}, and {stored} {'matches' if dataset.counts.rows == 1 else 'match'} the account.")
    if model:
        from raypack.integrations.transformers.proof import compare_losses, load_model
        from raypack.store.source import Source

        if not dataset.shards:
            raise DatasetError(f"{dataset.folder} has no rows to run the model on.")
        losses = compare_losses(load_model(model, dataset.shape), Source(dataset).sample(rows), dataset.shape)
        words = (
            f"{losses.packed:.6f} in rows and {losses.alone:.6f} example by example, over "
            f"{amount(losses.tokens, 'token')} in {amount(losses.segments, 'segment')}; one token's differs by at "
            f"most {losses.worst_token:.1e}"
        )
        if not losses.agree:
            raise DatasetError(f"The losses differ: {words}. This model does not keep the segments apart.")
        say(f"OK: the loss is {words}.")


@app.command()
def vocab(config: ConfigFile, overrides: Overrides = None) -> None:
    """Build the vocabulary files that the config names."""
    from raypack.config import load_config

    job = load_config(config, overrides or [])
    from raypack.pipeline.vocab import build_vocabularies
    from raypack.report.terminal import say

    for line in build_vocabularies(job):
        say(line)


@app.command()
def export(
    directory: Directory,
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", help="Gives PREFIX.bin and PREFIX.idx.")],
    format: Annotated[ExportFormat, typer.Option()] = ExportFormat.megatron,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files of those names.")] = False,
    by_source: Annotated[bool, typer.Option("--by-source", help="Write PREFIX-SOURCE for each source.")] = False,
) -> None:
    """Write a dataset in another trainer's format."""
    from raypack.integrations.megatron.export import export_megatron
    from raypack.report.terminal import say
    from raypack.store.manifest import StoredDataset

    for own, done in export_megatron(StoredDataset(directory), prefix, overwrite, by_source).items():
        held = f"{amount(done.documents, 'document')}, {amount(done.tokens, 'token')} as {done.dtype}"
        say(f"Wrote {own}.bin and {own}.idx: {held}.")


def _print_lines(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        print(json.dumps(row, default=str))


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        from raypack.report.printable import printable

        return "\n".join(map(printable, record.getMessage().split("\n")))


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # at the default, collections are a fifth of the imports' time
    atexit.register(gc.freeze)  # or Python would search all that is loaded for garbage as it exits
    handler = logging.StreamHandler()
    handler.setFormatter(_Plain())
    log = logging.getLogger("raypack")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # An exit unwinds as Ctrl-C does: a private Ray ends, and temporary files go.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(arguments, prog_name="raypack")
    except RaypackError as error:
        log.error("Error: %s", error)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
