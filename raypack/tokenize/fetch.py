"""Finds a tokenizer's files: in a folder, beside a tokenizer.json, or on the hub."""

import contextlib
import os
import re
from pathlib import Path

from raypack import files
from raypack.errors import ConfigError

DEFINITION = "tokenizer.json"
COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "config.json")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_KINDS = "a hub id, a folder with a tokenizer.json, a tokenizer.json or a SentencePiece .model"


def read(location: str, key: str) -> bytes | None:
    """A file's bytes, or None if there is no such file."""
    try:
        return files.read_bytes(location).to_pybytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {files.redact(location)}: {error.strerror or 'read failed'}") from None


def fetch(name: str, revision: str | None, key: str) -> dict[str, bytes]:
    """The files, under the names that the hub gives them."""
    base, options = files.split_options(name)
    local = files.absolute(name)
    is_file = os.path.isfile(local) or (base.lower().endswith((".json", ".model")) and not os.path.isdir(local))
    if not is_file and not os.path.isdir(local) and _HUB_ID.fullmatch(name):
        return _from_hub(name, revision, key)
    definition = read(name if is_file else files.join(name, DEFINITION), key)
    if definition is None:
        problem = "holds no tokenizer.json" if os.path.isdir(local) else "was not found"
        raise ConfigError(f"{key}: {files.redact(name)} {problem}. Give {_KINDS}.")
    if is_file and base.lower().endswith(".model"):
        return {"tokenizer.model": definition}
    if is_file and os.path.basename(base) != DEFINITION:
        return {DEFINITION: definition}  # the files beside it may be another tokenizer's
    folder = os.path.dirname(files.absolute(base)) + options if is_file else name
    found = {companion: read(files.join(folder, companion), key) for companion in COMPANIONS}
    return {DEFINITION: definition} | {name: data for name, data in found.items() if data is not None}


def _from_hub(name: str, revision: str | None, key: str) -> dict[str, bytes]:
    """The cache is trusted without asking the hub, so a rerun is quick and gets the same tokenizer."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, DEFINITION, revision=revision)
    definition = Path(cached) if isinstance(cached, str) else _download(name, DEFINITION, revision, key)
    if definition is None:
        raise ConfigError(
            f"{key}: {name} is not a local path, and no tokenizer.json could be had from the hub under that id. "
            f"Check the spelling and the connection, and give {_KINDS}."
        )
    paths = {DEFINITION: definition}
    for companion in COMPANIONS:
        cached = try_to_load_from_cache(name, companion, revision=revision)
        path = _download(name, companion, revision, key, definition.parent) if cached is None else cached
        if isinstance(path, str | Path):
            paths[companion] = Path(path)
    return {file: path.read_bytes() for file, path in paths.items()}


def _download(name: str, file: str, revision: str | None, key: str, snapshot: Path | None = None) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except LocalEntryNotFoundError:  # offline: like transformers, make do with what is cached
        return None
    except EntryNotFoundError:
        if snapshot:
            _note_absence(snapshot, file)
        return None
    except (OSError, ValueError) as error:
        status = getattr(error.response, "status_code", None) if isinstance(error, HfHubHTTPError) else None
        at = f" at revision {revision}" if revision else ""
        raise ConfigError(
            f"{key}: {name} is not a local path, and the hub would not give its {file}{at} "
            f"({f'HTTP {status}' if status else type(error).__name__}). Check the spelling; "
            "a gated or private model needs `hf auth login`."
        ) from None


def _note_absence(snapshot: Path, file: str) -> None:
    """The hub's client keeps this note itself, but only if the server names the commit, which mirrors may not."""
    note = snapshot.parent.parent / ".no_exist" / snapshot.name / file
    with contextlib.suppress(OSError):  # the cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
