"""The JSON Schema of a job or a mixture, with each key's description and the short forms that the YAML accepts."""

import re
from typing import Any

from pydantic import BaseModel

from raypack.config.descriptions import DESCRIPTIONS
from raypack.objectives import OBJECTIVES

_TEXT = {"type": "string"}
_SHORT_SECTIONS = {"TokenizerConfig": _TEXT, "MixtureSource": _TEXT, "ObjectiveConfig": {"enum": list(OBJECTIVES)}}


def json_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Pydantic's own schema knows only the long forms, since validators expand the short ones."""
    schema = model.model_json_schema()
    sections = {model.__name__: schema} | schema["$defs"]
    described = {section.__name__: keys for section, keys in DESCRIPTIONS.items()}
    for name, section in sections.items():
        for key, key_schema in section.get("properties", {}).items():
            key_schema.pop("title", None)
            if isinstance(key_schema.get("default"), dict) and key_schema["default"]:
                del key_schema["default"]  # a whole section, whose keys have their own
            if short := _short_forms(name, key, key_schema):
                key_schema = section["properties"][key] = {"anyOf": [key_schema, *short]}
            key_schema["description"] = re.sub(r"\[([^]]*)\]\([\w/#.-]*\)", r"\1", described[name][key])
    if "ObjectiveConfig" in sections:
        sections["ObjectiveConfig"]["properties"]["name"]["enum"] = list(OBJECTIVES)
    for name, section in schema["$defs"].items():
        if "properties" in section and not section.get("required"):
            section["type"] = ["object", "null"]  # a section with nothing under it has its defaults
        if name in _SHORT_SECTIONS:
            schema["$defs"][name] = {"anyOf": [section, _SHORT_SECTIONS[name]]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def _short_forms(section: str, key: str, schema: dict[str, Any]) -> list[dict[str, Any]]:
    if key == "input":
        return [_TEXT, {"type": "array", "items": _TEXT, "minItems": 1}]
    if key == "where":
        return [schema["items"], {"type": "null"}]  # one condition
    if key in ("add_tokens", "add_special_tokens", "allow_special", "stop_tokens", "by") or (section, key) == (
        "ObjectiveConfig",
        "tokens",
    ):
        return [_TEXT]
    return {"map_version": [{"type": "number"}], "train": [{"type": "null"}]}.get(key, [])
