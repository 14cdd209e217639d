"""The tokens of each kind of field, by docs/fields.md and docs/chats.md."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tests.random_jobs.vocabulary import BOS, EOS, IDS, PAD, adds_bos, encode

IGNORE = -100


class Token(NamedTuple):
    """A token, with all that is cut and padded along with it."""

    id: int
    trained: bool = True
    type: int = 0  # 1 in a pair's second text
    value: float = 0.0  # of a `per_token` field


@dataclass
class Field:
    """A sequence field of a job."""

    name: str
    keys: dict
    job: dict

    def setting(self, key, default=None):
        """The field's value for a key of `layout`, or else the job's."""
        return self.keys.get(key, self.job["layout"].get(key, default))

    def column(self, name):
        return f"{self.name}_{name}" if len(sequence_fields(self.job)) > 1 else name

    @property
    def kind(self):
        return self.keys.get("kind", "text")

    @property
    def objective(self):
        return self.keys.get("objective", {}).get("name")

    @property
    def role(self):
        return self.keys.get("role", "encoder" if self.objective in ("masked", "spans") else "causal")

    @property
    def pad(self):
        return self.keys.get("pad_value", PAD)

    @property
    def has_mask(self):
        return self.kind == "chat" or bool({"prompt", "labels", "loss_mask"} & set(self.keys))

    @property
    def start(self):
        wanted = self.keys.get("bos", self.kind in ("text", "words") and adds_bos(self.job["tokenizer"]))
        return [
            Token(IGNORE if self.role == "tags" else BOS, trained=self.role == "causal" and not self.has_mask)
        ] * wanted

    @property
    def end(self):
        wanted = self.keys.get("eos", self.kind in ("text", "words"))
        return [Token(IGNORE if self.role == "tags" else EOS, type=int("pair" in self.keys))] * wanted

    def read(self, record):
        if "template" in self.keys:
            return fill(self.keys["template"], record)
        return record[self.keys.get("column", self.name)]

    def encode(self, text, **marks):
        return [Token(number, **marks) for number in encode(text, self.job["tokenizer"])]


def sequence_fields(job):
    return [Field(name, keys, job) for name, keys in job["fields"].items() if keys.get("kind") != "value"]


def fill(template, record):
    return re.sub(r"\{(.*?)\}", lambda match: record[match[1]], template)


def text_tokens(field, record):
    tokens = field.encode(field.read(record))
    if tokens and "prompt" in field.keys:
        return field.encode(fill(field.keys["prompt"]["template"], record), trained=False) + tokens
    if tokens and "pair" in field.keys:
        second = field.encode(record[field.keys["pair"]], type=1)
        return [*tokens, Token(EOS), *second] if second else []
    return tokens


def given_tokens(field, record):
    ids, keys = field.read(record), field.keys
    trained = record[keys["loss_mask"]] if "loss_mask" in keys else [1] * len(ids)
    if "labels" in keys:
        trained = [label != IGNORE for label in record[keys["labels"]]]
    real = record[keys["attention_mask"]] if "attention_mask" in keys else [1] * len(ids)
    values = next((record[name] for name, other in field.job["fields"].items() if "per_token" in other), [0] * len(ids))
    return [Token(ids[at], bool(trained[at]), value=values[at]) for at in range(len(ids)) if real[at]]


def messages_of(field, record):
    system = [{"role": "system", "content": record[field.keys["system"]]}] if "system" in field.keys else []
    return system + field.read(record)


def render(field, messages):
    """The template gives each message's role, its words and an EOS."""
    train_on, tokens = field.keys.get("train_on", "assistant"), []
    for message in messages:
        trained = {"all": True, "assistant": message["role"] == "assistant", "last": message is messages[-1]}[train_on]
        tokens.append(Token(IDS[message["role"]], train_on == "all"))
        tokens += [*field.encode(message["content"], trained=trained), Token(EOS, trained)]
    return tokens


def word_tokens(field, record):
    words = sequence_fields(field.job)[0].read(record)
    if field.role != "tags":
        return [token for word in words for token in field.encode(word)]
    tokens = []
    for word, tag in zip(words, field.read(record), strict=True):
        tokens += [Token(field.keys["classes"].index(tag))] + [Token(IGNORE)] * (len(field.encode(word)) - 1)
    return tokens


# Each gives a record's tokens without markers, or none if the record is empty.
KINDS = {
    "text": text_tokens,
    "tokens": given_tokens,
    "chat": lambda field, record: render(field, messages_of(field, record)),
    "words": word_tokens,
}
