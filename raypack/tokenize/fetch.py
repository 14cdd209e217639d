"""Finds a tokenizer's files: in a folder, beside a tokenizer.json, or on the hub."""

import logging
import os
import re
from pathlib import Path

from raypack import files
from raypack.errors import ConfigError
from raypack.files import retries

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
COMPANIONS = (SETTINGS, "special_tokens_map.json", "chat_template.jinja", "config.json")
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


def fetch(name: str, revision: str | None, key: str, chats: bool) -> tuple[dict[str, bytes], str | None]:
    """A tokenizer's files, under the names that the hub gives them, and their commit if they are from the hub."""
    companions = COMPANIONS + FOR_CHATS * chats
    if os.path.exists(files.absolute(name)) or _has_file_suffix(name) or not _HUB_ID.fullmatch(name):
        return _from_path(name, key, companions), None
    try:
        snapshot = _from_hub(name, revision, key)
    except OSError as error:
        at = f" at revision {revision}" if revision else ""
        # The hub answers 401 for a repository that does not exist, so that it gives no private one away.
        if re.search(r"HTTP status 40[14]|HFValidationError", str(error)):
            raise ConfigError(
                f"{key}: {name} is not a local path, and the hub has no {DEFINITION} for it{at}. Check the spelling; "
                f"a private model needs `hf auth login`. A name is {_KINDS}."
            ) from None
        raise ConfigError(f"{key}: {name} is not a local path, and cannot be read from the hub{at}: {error}") from None
    found = {file: (snapshot / file).read_bytes() for file in (DEFINITION, *companions) if (snapshot / file).exists()}
    return found, snapshot.name


def _has_file_suffix(path: str) -> bool:
    return bool(_SENTENCEPIECE.search(path)) or path.lower().endswith(".json")


def _from_path(name: str, key: str, companions: tuple[str, ...]) -> dict[str, bytes]:
    base, options = files.split_options(name)
    local = files.absolute(name)
    is_model = bool(_SENTENCEPIECE.search(base))
    is_file = os.path.isfile(local) or (_has_file_suffix(base) and not os.path.isdir(local))
    definition = read(name if is_file else files.join(name, DEFINITION), key)
    if definition is None and os.path.isdir(local):
        _refuse_other_formats(name, sorted(os.listdir(local)), key)
    elif definition is not None and is_file:
        _refuse_other_formats(name, ([os.path.basename(base)] if not is_model or "tiktoken.model" in base else []), key)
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


def _from_hub(name: str, revision: str | None, key: str) -> Path:
    """The cache's folder for the commit that a revision is at. With a warm cache this takes one request."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def download(commit: str, listed: list[str]) -> Path:
        if DEFINITION not in listed:
            _refuse_other_formats(name, listed, key)
        for file in (*COMPANIONS, *FOR_CHATS):
            # Asking for settings that do not exist lets the cache know that there are none.
            if file in listed or (file == SETTINGS and hub.try_to_load_from_cache(name, file, revision=commit) is None):
                try:
                    hub.hf_hub_download(name, file, revision=commit)
                except EntryNotFoundError as error:
                    if isinstance(error, LocalEntryNotFoundError):  # the hub did not answer, so the file may exist
                        raise
        path = hub.hf_hub_download(name, DEFINITION, revision=commit)  # last, since offline it stands for them all
        if hub.try_to_load_from_cache(name, DEFINITION, revision=revision) != path:
            hub.hf_hub_download(name, DEFINITION, revision=revision)  # moves the cache's branch, for offline runs
        return Path(path).parent

    def cached() -> Path | None:
        path, settings = (hub.try_to_load_from_cache(name, file, revision=revision) for file in (DEFINITION, SETTINGS))
        # Settings that were never downloaded must not pass for ones that do not exist: the EOS could be wrong.
        return Path(path).parent if isinstance(path, str) and settings is not None else None

    def attempt() -> Path:
        if revision and re.fullmatch("[0-9a-f]{40}", revision):  # a commit never changes, and mirrors may not list it
            return cached() or download(revision, [DEFINITION, *COMPANIONS, *FOR_CHATS])
        try:
            info = hub.model_info(name, revision=revision, timeout=retries.SILENCE_SECONDS)
        except Exception as error:
            if not files.is_offline(error) or not (snapshot := cached()):
                raise
            log.info("The hub was not reached, so %s comes from the cache, at commit %.8s.", name, snapshot.name)
            return snapshot
        return download(str(info.sha), [file.rfilename for file in info.siblings or ()])

    return files.retrying(attempt, name)
