"""Draws a whole case from a seed, and writes its input files."""

from tests.random_jobs.case import Case, Job
from tests.random_jobs.draw.chance import Chance
from tests.random_jobs.draw.fields import draw_task
from tests.random_jobs.draw.layout import draw_shape
from tests.random_jobs.draw.loading import draw_loading
from tests.random_jobs.draw.sources import Tags, draw_source
from tests.random_jobs.vocabulary import CHAT_TEMPLATE, save_tokenizer

CHUNK_MB = [0.0005, 0.0015, 0.003, 1]


def draw_case(seed, folder):
    chance = Chance(seed)
    task, tags = draw_task(chance), Tags(chance.name(), chance.name())
    tokenizer = save_tokenizer(chance.choice(task.tokenizers), folder)
    if any(settings.get("kind") == "chat" for settings in task.fields.values()):
        (folder / "chat.jinja").write_text(CHAT_TEMPLATE)
        tokenizer["chat_template"] = str(folder / "chat.jinja")
    shared = {"tokenizer": tokenizer, "fields": task.fields, **draw_shape(chance, task), "runner": "local"}
    names = [chance.name() for _ in range(chance.one_of(*[1] * 14, 2, 2, 3))]
    jobs = [_draw_job(chance, task, tags, shared, folder / name, mixed=len(names) > 1) for name in names]
    return Case(seed, jobs, *draw_loading(chance, jobs))


def _draw_job(chance, task, tags, shared, folder, mixed):
    folder.mkdir()
    chunk_mb, other_chunk_mb = chance.sample(CHUNK_MB, 2)
    by_group = {"by": [tags.group]}
    output = {"path": str(folder / "out"), **chance.some(0.4, form=["tensors"])}
    output |= chance.some(0.2, validation=[0.3, {"share": 0.3, **by_group}])
    settings = shared | {"output": output, "chunk_mb": chunk_mb} | chance.some(shuffle=[False], seed=[1, 2**40])
    settings |= chance.some(0.25, dedup=[True, True, by_group, {"by": [next(iter(task.fields))]}])
    # The drawn records have few words and share values, and a drawn list may happen to be as long as a text.
    settings["allow"] = ["copies_differ", "uneven_split", "uncut_list"]

    needs_tags = settings.get("dedup") == by_group or isinstance(output.get("validation"), dict)
    sources, inputs = [], {}
    for number in range(1 if mixed else chance.one_of(*[1] * 6, 2, 3)):
        # Which copy `dedup` keeps would depend on the sample, which the manual does not spell out.
        source, files = draw_source(
            chance, task, tags, folder / f"in-{number}", needs_tags=needs_tags, may_sample="dedup" not in settings
        )
        sources.append(source | {"name": f"{folder.name} {number}"})
        inputs[sources[-1]["name"]] = files
    settings["input"] = sources
    history = chance.one_of(*["fresh"] * 9, *["appended"] * 4, *["over other chunks"] * 2, "over another job", "rerun")
    return Job(folder.name, settings, inputs, history, other_chunk_mb)
