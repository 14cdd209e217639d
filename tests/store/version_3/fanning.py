"""The map of fanned.yaml."""


def double_some(record):
    """Only a few records have the two words, so some chunks do not fan out at all."""
    text = record["text"]
    return [record, {"text": " ".join(reversed(text.split()))}] if "tide sea" in text else record
