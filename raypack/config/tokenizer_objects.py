"""A transformers or `tokenizers` object, in place of a tokenizer's name."""

import tempfile
from pathlib import Path
from typing import Any


def is_tokenizer(value: Any) -> bool:
    return hasattr(value, "get_vocab") and (hasattr(value, "save_pretrained") or hasattr(value, "to_str"))


def saved_files(tokenizer: Any) -> dict[str, bytes]:
    """What it would save, by name, so that it is read as a folder is."""
    if not hasattr(tokenizer, "save_pretrained"):
        return {"tokenizer.json": tokenizer.to_str().encode()}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = [path for path in sorted(Path(folder).rglob("*")) if path.suffix in (".json", ".jinja")]
        saved = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    if "tokenizer.json" not in saved:
        raise ValueError(f"{type(tokenizer).__name__} saves no tokenizer.json. Name its SentencePiece .model file.")
    return saved
