"""Draws a source: its records, its files, and the keys that choose among the records."""

from dataclasses import dataclass

from tests.random_jobs.case import InputFile
from tests.random_jobs.draw.files import FLAT, WRITERS, spell
from tests.random_jobs.maps import CHANGES

GROUPS = ["north", "юг", "東", "west", "مركز", "coast", "hills", "lakes"]


@dataclass
class Tags:
    """The names of two columns that no field reads: a number for `where`, and a group for `where` and `by`."""

    score: str
    group: str


def draw_source(chance, task, tags, folder, *, needs_tags, may_sample):
    """Gives the source's settings and its files."""
    folder.mkdir()
    if list(task.fields) == ["text"] and not needs_tags and chance.happens(0.5):
        format_, settings = "lines", {"format": "lines"}
    else:
        format_ = chance.one_of("jsonl", "jsonl", "jsonl", "json", "parquet", "parquet", "arrow", "csv", "csv", "tsv")
        settings = _draw_selection(chance, task, tags, format_)
    settings |= chance.some(0.2, repeat=[2, 2.5, 1.3, *[0.6] * may_sample])

    renamed = {ours: theirs for theirs, ours in settings.get("rename", {}).items()}
    chats, earlier, files = chance.one_of("plain", "sharegpt", "string"), [], []
    for number in range(chance.one_of(1, 1, 1, 2)):
        records = []
        for _ in range(chance.one_of(1, *range(4, 16))):
            records.append(_draw_record(chance, task, tags, settings, format_, earlier))
        spelled = [spell(record, format_, renamed, chats) for record in records]
        path, places = WRITERS[format_](chance, str(folder / f"{number}-{chance.choice(GROUPS)}"), spelled)
        files.append(InputFile(path, records, places))
    settings["paths"] = chance.one_of(str(folder), str(folder / "*"), [file.path for file in files])
    return settings, files


def _draw_selection(chance, task, tags, format_):
    settings = {}
    if chance.happens(0.3):
        conditions = [
            [tags.score, chance.one_of(">=", ">", "!="), chance.one_of(2, 3, 2.5)],
            [tags.score, chance.one_of("<", "<="), 7],
            [tags.group, "in", chance.sample(GROUPS, 6)],
            [tags.group, "not in", chance.sample(GROUPS, 2)],
        ]
        settings["where"] = chance.sample(conditions, chance.randint(1, 2))
    if chance.happens(0.35):
        settings["map"] = "tests.random_jobs.maps:" + chance.one_of("apply_changes", "yield_changes")
        settings |= chance.some(map_version=["v1"])
    plain = {name: value for make in task.makers for name, value in make().items() if "." not in name}
    if plain and chance.happens(0.3):
        name = chance.choice(list(plain))
        settings["rename"] = {f"{name}·old": name}
    if (texts := [name for name in task.texts if name in plain]) and format_ not in FLAT and chance.happens(0.3):
        name = chance.choice(texts)
        settings["defaults"] = {name: plain[name]}
    return settings


def _draw_record(chance, task, tags, settings, format_, earlier):
    """Some records copy an earlier one's columns, so that `dedup` has work."""
    parts = [make() for make in task.makers]
    if earlier and chance.happens(0.25):
        parts = [old if chance.happens(0.8) else new for old, new in zip(chance.choice(earlier), parts, strict=True)]
    earlier.append(parts)
    record = {name: value for part in parts for name, value in part.items()}
    if format_ == "lines":
        return record
    record |= {tags.score: chance.randint(0, 9), tags.group: chance.choice(GROUPS)}
    for name in settings.get("defaults", ()):
        if chance.happens(0.3):
            del record[name]
    if task.texts and chance.happens(0.04):
        record[task.texts[-1]] = ""
    if "map" in settings:
        changes = [chance.choice(task.makers)() if chance.happens(0.7) else {} for _ in range(3)]
        record[CHANGES] = chance.one_of(*[{}] * 8, changes[0], changes[0], None, [], changes[:1], changes[:2], changes)
    return record
