"""The guides run as printed, and the pages are in order. tests/runners/cluster/ runs the two that need a cluster."""

import math
import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.samples import ROOT, code_blocks

PAGES = [ROOT / "README.md", ROOT / "configs/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = [PAGES[0], *(page for page in PAGES if page.parent.name == "guides" and page.stem not in ("cluster", "daily"))]
# What a guide writes, the input that it has a line for each line of, and that input's lines that have none.
PREDICTIONS = {
    "fine-tuning": ("answers.jsonl", "preferences.jsonl", 0),
    "translation": ("test.de", "sentences.en", 0),
    "encoders": ("tags.jsonl", "places.jsonl", 0),
    "classification": ("predictions.csv", "properties.csv", 0),
    "vae": ("codes.jsonl", "molecules.csv", 1),
}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "d_kv": 8, "d_ff": 32, "num_decoder_layers": 1}


@pytest.fixture
def tiny_hub_models(monkeypatch):
    """A hub id gives that architecture and vocabulary, with a few random weights."""
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind, name, *arguments, **options):
        if Path(name).exists():
            return load(kind, name, *arguments, **options)
        config = transformers.AutoConfig.from_pretrained(name)
        if given := options.get("config"):  # it has the head that was asked for
            config = given
        config.update({key: size for key, size in SIZES.items() if hasattr(config, key)})
        return kind(config).float().eval()

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
@pytest.mark.long
def test_a_guide_trains_and_evaluates(page, tmp_path, monkeypatch, cli, tiny_hub_models):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "jobs"):
        Path(folder).symlink_to(ROOT / folder)
    names, gradients = {}, []

    def note(optimizer, *_):
        own = [weights.grad for group in optimizer.param_groups for weights in group["params"]]
        gradients.append(sum(float(gradient.abs().sum()) for gradient in own if gradient is not None))

    with register_optimizer_step_pre_hook(note):
        for language, code in code_blocks(page):
            if language == "yaml":
                Path(code.split()[1]).write_text(code)
            for command, *arguments in (
                map(partial(shlex.split, comments=True), code.splitlines()) if language == "sh" else ()
            ):
                if command in ("pip", "make"):
                    continue
                status, _, log = cli(*arguments)
                assert (command, status) == ("raypack", 0) and "Warning" not in log, log
            if language == "python":
                exec(code, names)
    assert gradients and all(0 < total < math.inf for total in gradients)
    assert 0 < torch.as_tensor(names["loss"]).item() < math.inf
    if page.stem in PREDICTIONS:
        written, given, header = PREDICTIONS[page.stem]
        lines = Path("out", written).read_text().splitlines()
        assert len(lines) + header == len(Path("configs/data", given).read_text().splitlines()) and "null" not in lines
    if page.stem == "pretraining":  # a model that has learnt little needs about 15 bits for a token of 2 to 5 bytes
        assert all(2 < bits < 8 for bits in names["bits_per_byte"].values())


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken, listed = [], set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(page))):
            target = (page.parent / path).resolve() if path else page
            listed |= {target} if page == PAGES[0] else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == [] and set(PAGES[1:]) <= listed


def test_prose_is_wrapped_at_120_columns():
    lines = [line for page in PAGES for line in prose(page).splitlines() if not line.startswith("|")]
    assert [line for line in lines if len(line) > 120] == []
