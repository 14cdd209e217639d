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

    cached = {file: try_to_load_from_cache(name, file, revision=revision) for file in (DEFINITION, *COMPANIONS)}
    paths = {file: Path(path) for file, path in cached.items() if isinstance(path, str)}
    was_cached = DEFINITION in paths
    for file in (file for file, path in cached.items() if path is None):
        path, status = _download(name, file, revision)
        if path:
            paths[file] = path
        elif status == 404 and DEFINITION in paths:
            _note_absence(paths[DEFINITION].parent, file)
        elif was_cached:
            break  # offline: like transformers, make do with the cache
        else:
            raise _refusal(name, file, revision, status, key)
    if DEFINITION not in paths:
        raise _refusal(name, DEFINITION, revision, 404, key)
    return {file: paths[file].read_bytes() for file in cached if file in paths}


def _download(name: str, file: str, revision: str | None) -> tuple[Path | None, int | None]:
    """The file, or else the HTTP status if the hub answered."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision)), None
    except (OSError, ValueError) as error:
        responses = [getattr(failure, "response", None) for failure in (error, error.__cause__)]
        return None, next((response.status_code for response in responses if response is not None), None)


def _refusal(name: str, file: str, revision: str | None, status: int | None, key: str) -> ConfigError:
    at = f" at revision {revision}" if revision else ""
    if status is None:
        problem = "the hub could not be reached. Check the spelling and the connection"
    else:
        problem = f"the hub gave no {file} for it{at} (HTTP {status}). Check the spelling"
        problem += "; a gated or private model needs `hf auth login`" if status in (401, 403) else ""
    return ConfigError(f"{key}: {name} is not a local path, and {problem}. A name is {_KINDS}.")


def _note_absence(snapshot: Path, file: str) -> None:
    """The hub's client keeps this note itself, but only if the server names the commit, which mirrors may not."""
    note = snapshot.parent.parent / ".no_exist" / snapshot.name / file
    with contextlib.suppress(OSError):  # the cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
