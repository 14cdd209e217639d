"""Works out a field's policies from its own keys and the job's."""

import re

from raypack.config.schema import CommonStart, Config
from raypack.core.field import TooLong
from raypack.errors import ConfigError

_NOISELESS_ROLES = ("encoder", "tags")


def too_long_policy(config: Config, name: str) -> TooLong:
    field = config.fields[name]
    asked, obstacle = field.too_long or config.layout.too_long, split_obstacle(config, name)
    if asked == "split" and obstacle:
        raise ConfigError(f"{too_long_key(config, name)}: {obstacle} cannot be split. Use truncate, drop or fail.")
    if asked == "drop_turns" and field.kind != "chat":
        raise ConfigError(f"{too_long_key(config, name)}: drop_turns is for chats, and field {name} is {field.kind}.")
    if config.layout.concatenates and obstacle:
        raise ConfigError(f"layout.algorithm: concat cuts examples, and {obstacle} cannot be split. Use auto.")
    if field.objective and config.layout.concatenates:
        raise ConfigError(
            f"layout.algorithm: concat cuts anywhere, and {field.objective.name} needs whole pieces. Use auto."
        )
    if field.objective and field.objective.rewrites_text and asked == "truncate":
        raise ConfigError(
            f"{too_long_key(config, name)}: truncating would cut off the middle. Use split, drop or fail."
        )
    if asked != "auto":
        return asked
    packed_text = config.layout.mode == "pack" and field.kind == "text"
    documents = packed_text or field.objective or any(source.holds_tokens for source in config.sources.values())
    documents = documents and not holds_molecules(config, name)
    return "split" if (documents and not obstacle) or config.layout.concatenates else "fail"


def holds_molecules(config: Config, name: str) -> bool:
    """Whether a field's texts are SMILES strings, which no piece of can stand alone."""
    tokenizer = config.fields[name].tokenizer or config.tokenizer
    in_smiles_files = any(re.search(r"\.smi(les)?\b", str(source.paths)) for source in config.sources.values())
    return bool(tokenizer and tokenizer.split == "smiles") or in_smiles_files


def too_long_key(config: Config, name: str) -> str:
    """The key that sets a field's policy, for messages."""
    return f"fields.{name}.too_long" if config.fields[name].too_long else "layout.too_long"


def fields_by_prompt(config: Config) -> list[list[str]]:
    """The sequence fields in groups. Those that have the same prompt, as a preference pair does, share a group."""
    groups: dict[object, list[str]] = {}
    for name, field in config.fields.items():
        prompt: object = field.prompt
        if isinstance(field.prompt, CommonStart):
            prompt = frozenset([field.column or name, field.prompt.common_with])
        if field.kind != "value":
            groups.setdefault((field.kind, prompt) if prompt else name, []).append(name)
    return list(groups.values())


def most_cells(config: Config, length: int) -> int:
    """A field's length, or less where such a row alone would exceed `max_tokens`."""
    budget, multiple = config.bucket and config.bucket.max_tokens, config.layout.width_multiple
    return budget // multiple * multiple if budget and budget < length else length


def split_obstacle(config: Config, name: str) -> str | None:
    """Why a field's examples cannot be cut into pieces, if they cannot."""
    field = config.fields[name]
    if sum(other.kind != "value" for other in config.fields.values()) > 1:
        return "an example of several sequence fields"
    if field.kind == "chat":
        return "a chat"
    if field.pair:
        return "a pair of texts"
    if field.column_of("labels") or field.column_of("loss_mask"):
        return "an example with a loss mask"
    return None if field.prompt is None else "an example with a prompt"


def field_shift(role: str, setting: bool | None, job: bool, forced: bool = False) -> bool:
    """A `forced` setting, as the Loader's, wins over the field's. It never turns on an encoder's or tags'."""
    if setting is not None and not forced:
        return setting
    return job and (bool(setting) or role not in _NOISELESS_ROLES)


def field_dropout(role: str, setting: float | None, job: float, forced: bool = False) -> float:
    """A `forced` rate, as the Loader's, replaces the field's unless that is 0."""
    if setting is not None:
        return job if forced and setting else setting
    return 0.0 if role in _NOISELESS_ROLES else job
