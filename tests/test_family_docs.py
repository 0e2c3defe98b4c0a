"""The pages on families say what the code does."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import zoo.blocks
from tests.support.families import LLAMA
from tests.support.tiny import random_model, saved
from tests.support.vocabularies import write_sentencepiece

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/add_a_family.py"


def test_the_table_of_families_is_current():
    script = runpy.run_path(str(ROOT / "docs/family_table.py"))
    assert script["PAGE"].read_text().endswith(f"\n\n{script['table']()}"), "run docs/family_table.py"


def test_the_guides_show_the_example_and_every_block():
    guide = (ROOT / "docs/adding-a-family.md").read_text()
    assert re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0] in EXAMPLE.read_text()
    pages = guide + (ROOT / "docs/blocks.md").read_text()
    assert [name for name in zoo.blocks.__all__ if not re.search(rf"(`|blocks\.){name}\b", pages)] == []


@pytest.mark.slow
@pytest.mark.ci
def test_a_family_from_a_users_file_reaches_the_workers():
    reference = saved(random_model("stablelm", **LLAMA, vocab_size=300, use_qkv_bias=True))
    library = write_sentencepiece(reference.folder / "tokenizer.model")
    command = [sys.executable, EXAMPLE, reference.folder, "--tp", "2", "--prompt", "the tide"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert printed.endswith(f"{reference.greedy(library.encode('the tide', add_bos=True), 16)}\n".encode())
