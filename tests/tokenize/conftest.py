from functools import cache

import pytest

from raypack.tokenize import load_tokenizer, resolve


@pytest.fixture(autouse=True)
def hub_tokenizers_load_once(monkeypatch):
    """Loading takes most of a second, and a Tokenizer is a frozen value. Local files are read anew each time."""

    def load(config, where, chats):
        from_hub = config.name and not config.name.startswith("/") and config.chat_template is None
        return (_load_once if from_hub else load_tokenizer)(config, where, chats)

    monkeypatch.setattr(resolve, "load_tokenizer", load)


_load_once = cache(load_tokenizer)
