"""Finds a tokenizer's files: in a folder, beside a tokenizer.json, or on the hub."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from raypack import files
from raypack.errors import ConfigError

DEFINITION = "tokenizer.json"
COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "config.json")
GENERATION, TOOL_TEMPLATE = FOR_CHATS = ("generation_config.json", "additional_chat_templates/tool_use.jinja")
_SENTENCEPIECE = re.compile(r"\.model(\.v\w+)?$", re.IGNORECASE)  # Mistral's files end in a version
CONVERT = (
    "Make a tokenizer.json of it with transformers.AutoTokenizer.from_pretrained(FOLDER).save_pretrained(OUT), where "
    "FOLDER holds the model's config.json too, and give OUT as tokenizer.name."
)
# Files that hold a tokenizer in another form, each with what it is.
_OTHER_FORMATS = {
    r"tiktoken|tekken": "a tiktoken or tekken file",
    r"^vocab\.txt$": "a WordPiece vocabulary, as BERT's",
    r"^(merges\.txt|vocab\.json)$": "half of a BPE tokenizer, which is a vocab.json with a merges.txt",
}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_KINDS = "a hub id, a folder with a tokenizer.json, a tokenizer.json or a SentencePiece .model"

log = logging.getLogger("raypack")


def read(location: str, key: str) -> bytes | None:
    """A file's bytes, or None if there is no such file."""
    try:
        return files.read_bytes(location).to_pybytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        reason = error.strerror or files.without_credentials(str(error), location)
        raise ConfigError(f"{key}: cannot read {files.shown(location)}: {reason}") from None


def fetch(name: str, revision: str | None, key: str, chats: bool) -> dict[str, bytes]:
    """The files, under the names that the hub gives them."""
    companions = COMPANIONS + FOR_CHATS * chats
    base, options = files.split_options(name)
    local = files.absolute(name)
    is_model = bool(_SENTENCEPIECE.search(base))
    is_file = os.path.isfile(local) or ((is_model or base.lower().endswith(".json")) and not os.path.isdir(local))
    if not is_file and not os.path.isdir(local) and _HUB_ID.fullmatch(name):
        return _from_hub(name, revision, key, companions)
    definition = read(name if is_file else files.join(name, DEFINITION), key)
    if definition is None and os.path.isdir(local):
        _refuse_other_formats(name, sorted(os.listdir(local)), key)
    elif definition is not None and is_file:
        _refuse_other_formats(name, [os.path.basename(base)] * (not is_model or "tiktoken.model" in base), key)
    if definition is None:
        problem = "holds no tokenizer.json" if os.path.isdir(local) else "was not found"
        raise ConfigError(f"{key}: {files.shown(name)} {problem}. Give {_KINDS}.")
    if is_file and is_model:
        if re.match(rb"([A-Za-z0-9+/]+=* \d+\r?\n){2}", definition):
            raise ConfigError(
                f"{key}: {files.shown(name)} is a tiktoken file, as Llama 3's, and not SentencePiece. {CONVERT}"
            )
        return {"tokenizer.model": definition}
    if is_file and os.path.basename(base) != DEFINITION:
        return {DEFINITION: definition}  # the files beside it may be another tokenizer's
    folder = os.path.dirname(files.absolute(base)) + options if is_file else name
    found = {companion: read(files.join(folder, companion), key) for companion in companions}
    return {DEFINITION: definition} | {name: data for name, data in found.items() if data is not None}


def _refuse_other_formats(name: str, listed: list[str], key: str) -> None:
    for pattern, what in _OTHER_FORMATS.items():
        if other := next(filter(re.compile(pattern).search, listed), None):
            raise ConfigError(f"{key}: {files.shown(name)} gives no tokenizer.json. {other} is {what}. {CONVERT}")
    if model := next(filter(_SENTENCEPIECE.search, listed), None):
        raise ConfigError(
            f"{key}: {files.shown(name)} has no tokenizer.json, but it has {model}. If that is a SentencePiece model, "
            f"give the file's own path. Llama 3's is a tiktoken file. {CONVERT}"
        )


def _from_hub(name: str, revision: str | None, key: str, companions: tuple[str, ...]) -> dict[str, bytes]:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        """A stand-in for the hub's progress bar, which shows nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    wanted = [DEFINITION, *companions]
    # Stay with the cached commit, so that a rerun is quick and gets the same tokenizer.
    cached = try_to_load_from_cache(name, DEFINITION, revision=revision)
    commit = Path(cached).parent.name if isinstance(cached, str) else revision
    try:
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=wanted, tqdm_class=NoBar))
    except (OSError, ValueError) as error:
        if isinstance(cached, str):  # the hub is out of reach, and the cache is partial
            return _cached_files(name, Path(cached).parent, wanted, key)
        responses = [getattr(failure, "response", None) for failure in (error, error.__cause__)]
        status = next((response.status_code for response in responses if response is not None), None)
        raise _hub_error(name, revision, status, key) from None
    if not (folder / DEFINITION).exists():
        _refuse_other_formats(name, _listing(name, folder.name) or [], key)
        raise _hub_error(name, revision, 404, key)
    return _cached_files(name, folder, wanted, key)


def _cached_files(name: str, folder: Path, wanted: list[str], key: str) -> dict[str, bytes]:
    """One commit's files. Offline, a file that was never downloaded must not pass for one that does not exist."""
    from huggingface_hub import try_to_load_from_cache

    found = {file: (folder / file).read_bytes() for file in wanted if (folder / file).exists()}
    unknown = [file for file in wanted if try_to_load_from_cache(name, file, revision=folder.name) is None]
    if unknown and (listed := _listing(name, folder.name)) is not None:
        unknown = [file for file in unknown if file in listed]
    elif b'"eos_token"' in found.get("tokenizer_config.json", b""):
        unknown = []  # most repositories lack some of the others
    if "tokenizer_config.json" in unknown:
        raise ConfigError(
            f"{key}: the cache has only part of {name}, and the hub could not be reached. Without its "
            "tokenizer_config.json the EOS could be wrong. Run once with a connection, or name a folder."
        )
    if unknown:
        log.warning("The hub could not be reached, and %s of %s is not cached. Check the EOS.", unknown[0], name)
    return found


def _listing(name: str, commit: str) -> list[str] | None:
    import huggingface_hub as hub

    with suppress(Exception):  # none is cached, or this release of the library keeps none
        return [file.path for file in hub.get_cached_repo_tree(name, revision=commit)]
    with suppress(Exception):  # each release has its own network errors
        return hub.list_repo_files(name, revision=commit)
    return None


def _hub_error(name: str, revision: str | None, status: int | None, key: str) -> ConfigError:
    at = f" at revision {revision}" if revision else ""
    if status is None:
        problem = "the hub could not be reached. Check the spelling and the connection"
    else:
        problem = f"the hub gave no {DEFINITION} for it{at} (HTTP {status}). Check the spelling"
        problem += "; a gated or private model needs `hf auth login`" if status in (401, 403) else ""
    return ConfigError(f"{key}: {name} is not a local path, and {problem}. A name is {_KINDS}.")
