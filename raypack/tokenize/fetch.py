"""Finds a tokenizer's files: in a folder, beside a tokenizer.json, or on the hub."""

import os
import re
from pathlib import Path
from typing import Any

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
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    wanted = [DEFINITION, *COMPANIONS]
    # Stay with the cached commit, so that a rerun is quick and gets the same tokenizer.
    cached = try_to_load_from_cache(name, DEFINITION, revision=revision)
    commit = Path(cached).parent.name if isinstance(cached, str) else revision
    try:
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=wanted, tqdm_class=NoBar))
    except (OSError, ValueError) as error:
        responses = [getattr(failure, "response", None) for failure in (error, error.__cause__)]
        status = next((response.status_code for response in responses if response is not None), None)
        raise _hub_error(name, revision, status, key) from None
    if not (folder / DEFINITION).exists():
        raise _hub_error(name, revision, 404, key)
    return {file: (folder / file).read_bytes() for file in wanted if (folder / file).exists()}


def _hub_error(name: str, revision: str | None, status: int | None, key: str) -> ConfigError:
    at = f" at revision {revision}" if revision else ""
    if status is None:
        problem = "the hub could not be reached. Check the spelling and the connection"
    else:
        problem = f"the hub gave no {DEFINITION} for it{at} (HTTP {status}). Check the spelling"
        problem += "; a gated or private model needs `hf auth login`" if status in (401, 403) else ""
    return ConfigError(f"{key}: {name} is not a local path, and {problem}. A name is {_KINDS}.")
