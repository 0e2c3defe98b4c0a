"""The manual's Python samples run as they are written, and its links lead somewhere."""

import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import transformers

import zoo
from tests.models.vision.processors import checkpoint, picture
from tests.support.adapters import adapted
from tests.support.families import LLAMA
from tests.support.hub import SMOL
from tests.support.tiny import random_model, saved

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SAMPLES = {
    name: samples
    for name, page in PAGES.items()
    if (samples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    and name != "adding-a-family.md"  # its sample is part of an example, which has a test
}


@cache
def small_smol():
    """Stands in for SmolLM2, with its tokenizer."""
    tiny = saved(random_model("llama", **LLAMA, vocab_size=49152, num_hidden_layers=4))
    transformers.GenerationConfig(eos_token_id=2).save_pretrained(tiny.folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tiny.folder)
    return tiny


def _adapter():
    shutil.copytree(adapted(small_smol(), target_modules=["q_proj"]).folder, "my-adapter")


def _vision():
    shutil.copytree(checkpoint("qwen2_5_vl"), "Qwen/Qwen2.5-VL-3B-Instruct")
    picture().save("cat.jpg")


# Files that a reader has, or that would be too large to download.
FILES = {"quantization.md": _adapter, "vision.md": _vision}


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.hub
@pytest.mark.parametrize("page", SAMPLES)
def test_a_pages_samples_run_as_pasted_from_top_to_bottom(page, load, tmp_path, monkeypatch):
    source = small_smol().folder
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source, SMOL)  # a folder comes before the Hub
    if page in FILES:
        FILES[page]()
    if page != "README.md":  # the other pages spare the start of new workers
        monkeypatch.setattr(zoo, "load", load)
    names = {"__name__": "__main__"}
    for sample in SAMPLES[page]:
        exec(compile(sample, page, "exec"), names)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for link in re.findall(r"\]\((?!https:)(.*?)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in _anchors(target)), link


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if f"(docs/{name})" not in readme] == ["README.md"]
