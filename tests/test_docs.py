"""The manual's samples run as they are written, its links lead somewhere, and its lists match the source."""

import ast
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import transformers

import zoo
from tests.models.vision.processors import checkpoint, picture
from tests.support.families import LLAMA
from tests.support.hub import SMOL
from tests.support.tiny import random_model, saved

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PACKAGES = ("zoo", "parallel", "loaders")


def python_samples(name):
    """A page's samples. Fragments that cannot run alone are fenced as `py`, and are left out."""
    samples = re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)
    if name == "adding-a-family.md":
        return samples[1:]  # the first is part of an example, which test_family_docs.py runs
    return samples


SAMPLES = {name: python_samples(name) for name in PAGES if python_samples(name)}


@cache
def small_smol():
    """Stands in for SmolLM2, with its tokenizer."""
    tiny = saved(random_model("llama", **LLAMA, vocab_size=49152, num_hidden_layers=4))
    transformers.GenerationConfig(eos_token_id=2).save_pretrained(tiny.folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tiny.folder)
    return tiny


def _write_vision_files():
    shutil.copytree(checkpoint("qwen2_5_vl"), "Qwen/Qwen2.5-VL-3B-Instruct")
    picture().save("cat.jpg")


# Files that a reader has, or that would be too large to download.
FILES = {"vision.md": _write_vision_files}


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


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.hub
def test_the_picture_of_a_split_is_what_zoo_plan_prints():
    readme = PAGES["README.md"].read_text()
    shown = re.search(r"^```console\n\$ (.*?)\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    command, picture_text = shown.groups()
    printed = subprocess.check_output([sys.executable, "-m", *command.split()], encoding="utf-8")
    assert picture_text in printed
    assert shown.group() in PAGES["layouts.md"].read_text()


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


@cache
def source_text():
    return "\n".join(file.read_text() for package in PACKAGES for file in (ROOT / package).rglob("*.py"))


def source_strings():
    """Every string in the source, and each fixed part of an f-string, on a line of its own."""
    nodes = ast.walk(ast.parse(source_text()))
    return "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))


def test_the_page_of_errors_quotes_the_source():
    messages = re.findall(r"^\| `(.*?)` \|", PAGES["errors.md"].read_text(), re.MULTILINE)
    fixed_parts = [part.strip() for message in messages for part in message.split("…")]
    strings = source_strings()
    assert messages
    assert [part for part in fixed_parts if part not in strings] == []


def test_the_page_of_variables_has_each_that_the_source_reads():
    read_by_name = re.findall(r'environ(?:\.get\(|\[)"(\w+)"', source_text())
    ours = re.findall(r"\bZOO_\w+", source_text())
    page = PAGES["environment.md"].read_text()
    assert {name for name in read_by_name + ours if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("name", PAGES)
def test_the_paths_that_a_page_names_exist(name):
    folders = "|".join([*PACKAGES, "tests", "examples", "scripts", "docs"])
    paths = re.findall(rf"(?<![\w/])(?:{folders})/[\w/.-]*\w", PAGES[name].read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
