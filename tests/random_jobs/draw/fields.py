"""Draws a job's fields, and says how to draw the columns that they read. A new kind of job is one entry in TASKS."""

from dataclasses import dataclass, field

from tests.random_jobs.vocabulary import TOKENS, WORDS

CLASSES = ["good", "плохо", "中立"]
CUTTING = ("truncate", "drop")


@dataclass
class Task:
    """Sequence fields, and what the rest of the job may be."""

    fields: dict
    makers: list  # each is a function that draws some columns of a record, as a dict
    too_long: tuple = CUTTING  # the policies that these fields allow
    tokenizers: tuple = ("words", "bare", "marked")
    texts: list = field(default_factory=list)  # the columns that may be empty or null


def words(chance, most=12):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, chance.one_of(2, most // 2, most, 2 * most))))


def text_task(chance, fields, columns, most=12, **rest):
    return Task(fields, [lambda name=name: {name: words(chance, most)} for name in columns], texts=columns, **rest)


def column_name(chance):
    return f"{chance.name()}.inner" if chance.happens(0.1) else chance.name()


def markers(chance):
    return chance.some(0.2, bos=[True, False], eos=[True, False])


def documents(chance):
    column = column_name(chance)
    fields = {chance.name(): {"column": column, **markers(chance)}}
    return text_task(chance, fields, [column], too_long=("split", *CUTTING))


def lines(chance):
    return text_task(chance, {"text": {}}, ["text"], too_long=("split", *CUTTING))


def template(chance):
    first, second = chance.name(), chance.name()
    fields = {chance.name(): {"template": f"{{{first}}} then {{{second}}}", **markers(chance)}}
    return text_task(chance, fields, [first, second], 6, too_long=("split", *CUTTING))


def completions(chance):
    prompt, answer = chance.name(), chance.name()
    fields = {answer: {"prompt": {"template": f"{{{prompt}}} then "}, **markers(chance)}}
    return text_task(chance, fields, [prompt, answer], 5)


def preferences(chance):
    prompt, chosen, rejected = chance.name(), chance.name(), chance.name()
    settings = {"prompt": {"template": f"{{{prompt}}} then "}, "truncation_side": "right"}
    return text_task(chance, {chosen: dict(settings), rejected: dict(settings)}, [prompt, chosen, rejected], 4)


def translations(chance):
    source, target = chance.name(), chance.name()
    fields = {
        source: {"role": "encoder", **markers(chance), **chance.some(dropout=[0.3], too_long=CUTTING)},
        target: {"role": "decoder", **markers(chance), **chance.some(length=[8, 24], pad_value=[7])},
    }
    return text_task(chance, fields, [source, target], 8)


def pairs(chance):
    first, second = chance.name(), chance.name()
    return text_task(chance, {first: {"pair": second, "role": "encoder"}}, [first, second], 6, tokenizers=("marked",))


def masked(chance):
    name, objective = chance.name(), {"name": "masked", **chance.some(rate=[0.4, 1.0])}
    return text_task(chance, {name: {"objective": objective}}, [name], too_long=("split", *CUTTING))


def spans(chance):
    objective = {"name": "spans", **chance.some(0.6, anywhere=[True, False], rate=[0.3], mean_span=[1, 2])}
    name = chance.name()
    return text_task(chance, {name: {"objective": objective}}, [name], too_long=("split", *CUTTING))


def infill(chance):
    name, objective = chance.name(), {"name": "infill", **chance.some(rate=[1.0], spm_rate=[0.0, 1.0])}
    return text_task(chance, {name: {"objective": objective}}, [name], 3, too_long=("split",), tokenizers=("chars",))


def token_ids(chance):
    name, mask, padding, weights = (chance.name() for _ in range(4))
    key, usual = chance.one_of(None, None, "loss_mask", "labels"), chance.happens(0.5)
    if usual:  # the job leaves the keys out, so every record must show what these columns are
        mask, padding = "labels" if key == "labels" else "response_mask", "attention_mask"
    settings = {"kind": "tokens"} | ({key: mask} if key else {})
    fields = {name: settings}
    if chance.happens(0.3):
        settings["attention_mask"] = padding
    elif chance.happens(0.5):
        fields[weights] = {"kind": "value", "per_token": name, "dtype": "float32"}

    def make():
        ids = [chance.randrange(len(TOKENS)) for _ in range(chance.randint(2, chance.one_of(4, 12, 30)))]
        trained = [int(chance.happens(0.6) and not (usual and at == 0)) for at in range(len(ids))]
        pads = chance.randint(int(usual), 2) * ("attention_mask" in settings)
        columns = {name: ids + [0] * pads}
        if "loss_mask" in settings:
            columns[mask] = trained + [0] * pads
        if "labels" in settings:
            columns[mask] = [token if kept else -100 for token, kept in zip(ids, trained, strict=True)] + [-100] * pads
        if "attention_mask" in settings:
            columns[padding] = [1] * len(ids) + [0] * pads
        if weights in fields:
            columns[weights] = [chance.randint(-8, 8) / 4 for _ in ids]
        return columns

    whole = "loss_mask" in settings or "labels" in settings
    return Task(fields, [make], CUTTING if whole else ("split", *CUTTING))


def chats(chance):
    name, system = chance.name(), chance.one_of(chance.name(), "system")
    settings = {"kind": "chat", **chance.some(0.4, train_on=["last", "all"], system=[system])}

    def make():
        roles = ["system"] * ("system" not in settings and chance.happens(0.3))
        roles += ["user", "assistant"] * chance.randint(1, 3)
        return {name: [{"role": role, "content": words(chance, 2)} for role in roles]}

    makers = [make, lambda: {system: words(chance, 2)}] if "system" in settings else [make]
    return Task({name: settings}, makers, ("drop_turns", *CUTTING))


def tagged_words(chance):
    name, tags = chance.name(), chance.name()
    fields = {name: {"kind": "words", "role": "encoder"}, tags: {"kind": "words", "role": "tags", "classes": CLASSES}}

    def make():
        sentence = words(chance, 3).split()
        return {name: sentence, tags: chance.choices(CLASSES, k=len(sentence))}

    return Task(fields, [make], tokenizers=("chars", "marked"))


TASKS = [
    *(documents, documents, lines, template, completions, preferences, translations, pairs),
    *(masked, masked, spans, infill, token_ids, token_ids, chats, chats, tagged_words),
]
VALUES = [  # a value field's settings, and how to draw its column
    ({}, lambda chance: chance.randint(-5, 2**40)),
    ({}, lambda chance: chance.randint(-9, 9) + 0.5),
    ({}, lambda chance: chance.happens(0.5)),
    ({}, lambda chance: words(chance, 2)),
    ({}, lambda chance: [chance.randint(0, 9) + 0.25, 0.5]),
    ({"dtype": "float32"}, lambda chance: chance.randint(-9, 9) / 4),
    ({"dtype": "int32"}, lambda chance: chance.randint(0, 9)),
    ({"classes": CLASSES}, lambda chance: chance.choice(CLASSES)),
    ({"classes": CLASSES}, lambda chance: chance.sample(CLASSES, chance.randint(1, 3))),
]


def draw_task(chance):
    task = chance.choice(TASKS)(chance)
    first = next(iter(task.fields.values()))
    if "objective" not in first:
        first |= chance.some(0.1, min_length=[3, 5], max_length=[10, 20])
    for settings, make in chance.sample(VALUES, chance.one_of(0, 0, 1, 2)):
        column = column_name(chance)
        task.fields[chance.name()] = {"kind": "value", "column": column, **settings}
        task.makers.append(lambda column=column, make=make: {column: make(chance)})
    return task
