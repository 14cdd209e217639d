"""The `raypack` command. Each command imports what it needs, so that those without Ray start quickly."""

import atexit
import contextlib
import gc
import json
import logging
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from raypack.core.wording import amount
from raypack.errors import ConfigError, DatasetError, InputError, OutputError, RaypackError, refuse_windows

if TYPE_CHECKING:
    from raypack.config import Config

app = typer.Typer(
    help="Turn raw text into training batches. Start with: raypack init data.jsonl",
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
    """The formats that `raypack export` writes."""

    megatron = "megatron"


class RunnerName(StrEnum):
    """The runners, as a job's `runner` key names them."""

    auto = "auto"
    local = "local"
    processes = "processes"
    ray = "ray"


RunnerOption = Annotated[RunnerName, typer.Option(help="Where the shards are read.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"raypack {version('raypack')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _column(help: str) -> Any:
    return typer.Option(metavar="COLUMN", help=help)


@app.command(epilog="Example: raypack init data.jsonl --tokenizer openai-community/gpt2")
def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="The data: a file, folder, glob or URI.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[input.KEY=VALUE]...", help="Such as input.format=lines.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="Your model's hub id or folder.")] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The job file to write.")] = Path("job.yaml"),
    text: Annotated[str | None, _column("The column of text.")] = None,
    chat: Annotated[str | None, _column("The column of chats.")] = None,
    prompt: Annotated[str | None, _column("The column of prompts.")] = None,
    answer: Annotated[str | None, _column("The column of answers, or of chosen ones.")] = None,
    rejected: Annotated[str | None, _column("The column of rejected answers.")] = None,
    pair: Annotated[str | None, _column("With --text: the column of each pair's second text.")] = None,
    label: Annotated[list[str] | None, _column("A class or number to predict. It may be given several times.")] = None,
) -> None:
    """Look at your data, and write a job for it. It overwrites nothing."""
    from raypack.config.load import config_in
    from raypack.examine.views.terminal import say
    from raypack.init.job_file import job_text, new_job, without_credentials

    if os.path.lexists(output):
        raise ConfigError(f"{output} exists already. Name another file with --output.")
    flags = {
        "text": text,
        "chat": chat,
        "prompt": prompt,
        "answer": answer,
        "rejected": rejected,
        "pair": pair,
        "labels": label,
    }
    sections, obstacle = new_job(path, tokenizer, {key: flag for key, flag in flags.items() if flag}, overrides or [])
    job = job_text(without_credentials(sections))
    for line in job.splitlines():
        say(line)
    say("")
    if not obstacle:
        _show_first_rows(config_in(job_text(sections)), 1, first_example=True)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("x", encoding="utf-8") as file:
            file.write(job)
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}.") from None
    say(f"Wrote {output}. " + (obstacle or f"Read it, and then: raypack run {shlex.quote(str(output))}"))


class _RunCommand(TyperCommand):
    """The `run` command, which under `--json` also reports a wrong command line as JSON."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if as_json and hasattr(error, "format_message"):
                _print_lines([{"error": {"kind": "config", "message": error.format_message()}}])
            raise


@app.command(cls=_RunCommand, epilog="Example: raypack run job.yaml layout.length=4096")
def run(
    config: ConfigFile,
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the folder's dataset, once the new one is whole.")
    ] = False,
    append: Annotated[bool, typer.Option("--append", help="Add the input's new files to the dataset.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and an estimate. Write nothing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the result or the error, as JSON.")] = False,
) -> None:
    """Write the dataset. A rerun finishes or repairs it."""
    try:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            result = _run(config, overrides or [], overwrite, append, dry_run)
    except Exception as error:
        kind, status = _kind_and_status(error)
        if as_json:
            _print_lines([{"error": {"kind": kind, "message": str(error)}}])
        if not isinstance(error, RaypackError):
            raise
        logging.getLogger("raypack").error("Error: %s", error)
        raise typer.Exit(status) from None
    if as_json:
        _print_lines([result])


def _run(config: str, overrides: list[str], overwrite: bool, append: bool, dry_run: bool) -> dict[str, Any]:
    from raypack.config import load_config

    started, job = time.monotonic(), load_config(config, overrides)
    from raypack.examine.views import terminal

    if dry_run:
        from raypack.write.dry_run import dry_run as plan_job

        terminal.show_dry_run(plan := plan_job(job, overwrite, append))
        return plan
    from raypack.files import redact
    from raypack.store.manifest import StoredDataset
    from raypack.write.run import run as write

    manifest = write(job, overwrite=overwrite, append=append)
    terminal.show_summary(dataset := StoredDataset(str(job.output.path)))
    terminal.say(f"Done in {time.monotonic() - started:.1f} s.")
    return {"path": redact(dataset.folder.location), "commit": manifest.get("commit", 1), "counts": manifest["counts"]}


def _kind_and_status(error: Exception) -> tuple[str, int]:
    """What kind of failure a run had, and the exit status that tells an orchestrator so."""
    if not isinstance(error, RaypackError):
        return "internal", 1
    if error.temporary:
        return "temporary", os.EX_TEMPFAIL
    if isinstance(error, OutputError):
        return "output", 4
    return ("input", 3) if isinstance(error, InputError | DatasetError) else ("config", 2)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Sends all that is printed to standard error, also by a user's map or by a worker process."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__:
            sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)


@app.command(epilog="Example: raypack preview job.yaml --rows 2")
def preview(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Rows as they would be stored, one a line.")] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="Estimate pad, bucket and pack at several lengths.")
    ] = False,
) -> None:
    """Check the config and show the first rows. Only input.ray needs Ray for this."""
    from raypack.config import load_config

    settings = load_config(config, overrides or [])
    from raypack.examine.preview import with_readable_input

    with with_readable_input(settings) as readable:
        _preview(readable, rows, as_json, compare)


def _preview(settings: "Config", rows: int, as_json: bool, compare: bool) -> None:
    if not compare and not as_json:
        return _show_first_rows(settings, rows)
    from raypack.examine import preview as first
    from raypack.examine.views import terminal
    from raypack.job.announce import announce
    from raypack.job.prepare import prepare

    if compare:
        announce(*(prepared := prepare(settings)))
        records, estimates = first.compare(*prepared)
        return (
            _print_lines([estimate._asdict() for estimate in estimates])
            if as_json
            else terminal.show_estimates(records, estimates)
        )
    _, (made, _) = first.checked_preview(settings, exact=True)
    made.origin.log_findings(set())
    _print_lines(made.table.slice(0, rows).to_pylist())


def _show_first_rows(config: "Config", rows: int, first_example: bool = False) -> None:
    """Prints a job's first rows.

    With `first_example`, the one row that is shown holds only the input's first example.
    """
    from raypack.examine import preview as first
    from raypack.examine.views import terminal
    from raypack.examine.views.decode import segments

    if first_example:
        alone = {"max_segments": 1, "algorithm": "first_fit"} if config.layout.mode == "pack" else {}
        layout = config.layout.model_copy(update=alone)
        config = config.model_copy(update={"layout": layout, "shuffle": False})
    job, (made, sampled) = first.checked_preview(config, exact=False)
    made.origin.log_findings(set())
    for number in range(min(rows, len(made.table))):
        row = segments(made.table.slice(number, 1), job.shape, job.tokenizing.tokenizers, job.config.seed)
        places = made.origin.locate([segment.example_id for segment in row])
        terminal.show_row(number, row, places, job.shape, PREVIEW_CHARACTERS)
    terminal.show_legend(job.shape, "special_text" in made.origin.notices)
    if not first_example:
        terminal.say(f"The {'start of the ' if sampled else ''}first chunk gives {amount(len(made.table), 'row')}:")
        terminal.show_account(made.origin.counts)
        terminal.show_dropped(made.origin)


@app.command(epilog="Example: raypack inspect out/corpus --html report.html")
def inspect(
    data: Annotated[
        str, typer.Argument(metavar="DIR_OR_MIXTURE", help="A dataset's folder, or a mixture's YAML file.")
    ],
    row: Annotated[int | None, typer.Option(help="Show this row, decoded, with its source records.")] = None,
    state: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Loader's state, or a checkpoint: list a step's records.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="With --state: which state, if the checkpoint has several.")] = None,
    step: Annotated[int | None, typer.Option(help="With --state: this step of its epoch, not the next.")] = None,
    run_step: Annotated[int | None, typer.Option(min=0, help="With --state: this step of the whole run.")] = None,
    text: Annotated[bool, typer.Option("--text", help="With --state: show each record's text.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="The manifest, plan, row or records as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
) -> None:
    """Show a dataset's account or one row, a mixture's plan, or the records of a training step."""
    from raypack.load.sources import as_mixture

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
    data: str, state: str, key: str | None, step: int | None, run_step: int | None, text: bool, as_json: bool
) -> None:
    from raypack.examine.locate import step_records
    from raypack.examine.views import terminal
    from raypack.load.checkpoints import read_state

    if step is not None and run_step is not None:
        raise ConfigError("Give --step, which counts within the state's epoch, or --run-step, but not both.")
    wanted = step if run_step is None else run_step
    epoch, step, records = step_records(data, read_state(state, key), wanted, run_step is not None, text)
    _print_lines(records) if as_json else terminal.show_step(epoch, step, records)


def _inspect_mixture(path: str, as_json: bool, html: Path | None) -> None:
    from raypack.examine.views import terminal
    from raypack.files import redact
    from raypack.load.recipe import describe_plan
    from raypack.load.sources import Sources

    plan = describe_plan(Sources.without_transform(path))
    if html:
        from raypack.examine.views.page import render_plan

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
    from raypack.examine.locate import places_of
    from raypack.examine.views import figures, terminal
    from raypack.examine.views.decode import segments
    from raypack.job.stored import read_inputs, tokenizers_of
    from raypack.read import Inputs
    from raypack.store.manifest import StoredDataset, read_manifest

    dataset = StoredDataset(directory)
    if html:
        from raypack.examine.views.page import render_page

        _write_page(html, render_page(dataset))
    if row is not None:
        stored = dataset.row(row)
        decoded = segments(as_compact(stored, dataset.shape), dataset.shape, tokenizers_of(dataset), dataset.seed)
        inputs = read_inputs(dataset) or Inputs([], [])
        places = places_of(dataset, inputs, [segment.example_id for segment in decoded])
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


@app.command(epilog="Example: raypack find out/corpus --texts test.jsonl --output exclude.json")
def find(
    data: Annotated[
        str, typer.Argument(metavar="DIR_OR_MIXTURE", help="A dataset's folder, or a mixture's YAML file.")
    ],
    text: Annotated[list[str] | None, typer.Option(help="A text to look for. It may be given several times.")] = None,
    texts: Annotated[str | None, typer.Option(metavar="FILE", help="Texts, one for each line or record.")] = None,
    column: Annotated[str | None, _column("With --texts: the column that has them.")] = None,
    field: Annotated[str | None, typer.Option(metavar="NAME", help="Search only this field or value.")] = None,
    state: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Loader's state, or a checkpoint: give each hit's steps.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="With --state: which state, if the checkpoint has several.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each hit as a line of JSON.")] = False,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a list for Loader(exclude=...).")] = None,
    runner: RunnerOption = RunnerName.auto,
) -> None:
    """Find the examples that hold a text, whatever its case and white space."""
    from raypack.examine.find.search import find as search
    from raypack.examine.find.texts import sought_texts
    from raypack.examine.views.hits import show_hits, summary_lines
    from raypack.examine.views.terminal import say
    from raypack.load.exclusion_file import require_replaceable, write_exclusions

    saved = None
    if state is not None:
        from raypack.load.checkpoints import read_state

        saved = read_state(state, key)
    if output:
        require_replaceable(output)
    result = search(data, sought_texts(text or [], texts, column), field, saved, runner.value)
    if output:
        write_exclusions(output, result.exclusions)
        logging.getLogger("raypack").info("Wrote %s", output)
    _print_lines(result.hits) if as_json else show_hits(result)
    for line in summary_lines(result):
        logging.getLogger("raypack").info("%s", line) if as_json else say(line)


@app.command(epilog="Example: raypack diff out/before out/after --html diff.html")
def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A dataset's folder or URI.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The dataset to compare it with.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    runner: RunnerOption = RunnerName.auto,
) -> None:
    """Show how two datasets differ. The status is 1 if their records do, and 2 after an error."""
    from raypack.examine.diff.compare import compare
    from raypack.examine.views.differences import show_comparison

    try:
        comparison = compare(first, second, runner.value)
        if html:
            from raypack.examine.views.page import render_comparison

            _write_page(html, render_comparison(comparison))
    except RaypackError as error:
        logging.getLogger("raypack").error("Error: %s", error)
        raise typer.Exit(2) from None
    _print_lines([comparison.to_json()]) if as_json else show_comparison(comparison)
    raise typer.Exit(int(comparison.differs))


@app.command(epilog="Example: raypack verify out/corpus --model openai-community/gpt2")
def verify(
    directory: Directory,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Also compare packed and unpacked loss.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows the model is run on.")] = 8,
) -> None:
    """Check a dataset's checksums and invariants."""
    from raypack.examine.verify import problems
    from raypack.examine.views.terminal import say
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


@app.command(epilog="Example: raypack vocab job.yaml")
def vocab(config: ConfigFile, overrides: Overrides = None) -> None:
    """Build the vocabulary files that the config names."""
    from raypack.config import load_config

    job = load_config(config, overrides or [])
    from raypack.examine.views.terminal import say
    from raypack.write.vocab import build_vocabularies

    for line in build_vocabularies(job):
        say(line)


@app.command(epilog="Example: raypack export out/corpus megatron/corpus")
def export(
    directory: Directory,
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", help="Gives PREFIX.bin and PREFIX.idx.")],
    format: Annotated[ExportFormat, typer.Option()] = ExportFormat.megatron,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files of those names.")] = False,
    by_source: Annotated[bool, typer.Option("--by-source", help="Write PREFIX-SOURCE for each source.")] = False,
) -> None:
    """Write a dataset in another trainer's format."""
    from raypack.examine.views.terminal import say
    from raypack.integrations.megatron.export import export_megatron
    from raypack.store.manifest import StoredDataset

    for exported, done in export_megatron(StoredDataset(directory), prefix, overwrite, by_source).items():
        held = f"{amount(done.documents, 'document')}, {amount(done.tokens, 'token')} as {done.dtype}"
        say(f"Wrote {exported}.bin and {exported}.idx: {held}.")


@app.command(epilog="Example: raypack schema > raypack.schema.json")
def schema(mixture: Annotated[bool, typer.Option("--mixture", help="That of a mixture's file.")] = False) -> None:
    """Print the JSON Schema of a job's YAML file, for editors."""
    from raypack.config import Config, Mixture
    from raypack.config.json_schema import json_schema

    print(json.dumps(json_schema(Mixture if mixture else Config), indent=1))


def _print_lines(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        print(json.dumps(row, default=str))


class _Plain(logging.Formatter):
    """A log formatter that keeps users' text from acting on the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        from raypack.examine.views.printable import printable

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
    # Arrow's allocator then keeps a chunk's freed arrays for the next chunk, in place of having them cleared again.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "3000")  # in milliseconds
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # An exit unwinds as Ctrl-C does: a private Ray ends, and temporary files go.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        refuse_windows()
        app(arguments, prog_name="raypack")
    except RaypackError as error:
        log.error("Error: %s", error)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
