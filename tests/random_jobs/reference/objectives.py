"""How much each objective hides, and how to undo it, by docs/objectives.md and T5's paper."""

from tests.random_jobs.vocabulary import IDS, INFILL, SENTINELS


def hidden_tokens(field, ordinary):
    return max(round(ordinary * field.keys["objective"].get("rate", 0.15)), 1)


def span_lengths(field, length):
    """The lengths of the encoder's input and of the target, for a segment of this length."""
    ordinary = length - len(field.start + field.end)
    noise = min(hidden_tokens(field, ordinary), ordinary - 1)
    spans = min(max(round(noise / field.keys["objective"].get("mean_span", 3)), 1), noise, ordinary - noise)
    return length - noise + spans, noise + spans + len(field.end)


def longest_segment(field):
    length = longest = field.setting("length")
    while field.objective == "spans" and max(span_lengths(field, longest + 1)) <= length:
        longest += 1
    return longest


def undo_spans(field, inputs, target):
    sentinels, spans = [IDS[token] for token in SENTINELS], {}
    body = target[: len(target) - len(field.end)]
    assert target[len(body) :] == [token.id for token in field.end]
    for token in body:
        if token in sentinels:
            spans[token] = []
        else:
            spans[list(spans)[-1]].append(token)
    assert list(spans) == sentinels[: len(spans)] == [token for token in inputs if token in sentinels]
    assert all(spans.values())
    return [original for token in inputs for original in spans.get(token, [token])]


def undo_infill(ids):
    """Takes ids without start and end markers. In both orders, the suffix belongs last."""
    if IDS[INFILL[0]] not in ids:
        return ids
    prefix, suffix, middle = (ids.index(IDS[token]) for token in INFILL)
    assert prefix == 0
    return ids[1:suffix] + ids[middle + 1 :] + ids[suffix + 1 : middle]
