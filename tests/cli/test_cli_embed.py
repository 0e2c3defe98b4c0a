"""`zoo embed`, and the files that it writes."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import zoo
from tests.support import characters
from tests.support.command import run_zoo
from tests.support.encoders import old_folder
from zoo.cli import app

TEXTS = ["a, b", 'say "é"', "c d"]


@pytest.fixture(scope="module")
def folder():
    return old_folder(prompts={"query": "q: "})


def embed(folder, *args):
    command = ["embed", str(folder), "--device", "cpu", *map(str, args)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def check(vectors, folder, texts, **options):
    with zoo.load(folder, device="cpu") as model:
        np.testing.assert_allclose(vectors, model.embed(texts, **options).numpy(), atol=1e-5, strict=True)


def printed(out):
    rows = [json.loads(line) for line in out.splitlines()]
    assert [row["index"] for row in rows] == list(range(len(rows)))
    return np.array([row["embedding"] for row in rows], np.float32)


def written(path, content):
    path.write_text(content)
    return path


def test_a_blank_line_without_tokens_is_refused_at_once_or_gets_a_row_of_zeros(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.cli.embed._BATCH_TEXTS", 1)
    file = written(tmp_path / "a.txt", "a\n\nb\n\n")
    status, out, error = run_zoo("embed", characters.folder(), "--device", "cpu", "-i", file)
    assert status and not out and "line 2 " in error and "--allow-empty" in error
    vectors = printed(embed(characters.folder(), "-i", file, "--allow-empty"))
    with zoo.load(characters.folder(), task="embed", device="cpu") as model:
        np.testing.assert_allclose(vectors[::2], model.embed(["a", "b"]), atol=1e-5)
        with pytest.raises(ValueError, match="the title is empty"):
            model.embed(["a", ""], names=["the body", "the title"])
    assert vectors.shape == (4, 48) and not vectors[1::2].any()


def test_the_output_is_never_the_models_weights(folder):
    with pytest.raises(ValueError, match="is a file of a model"):
        embed(folder, "a", "-o", folder / "model.safetensors")


def test_arguments_give_json_lines(folder):
    vectors = printed(embed(folder, *TEXTS, "--prompt-name", "query", "--dimensions", 5))
    check(vectors, folder, TEXTS, prompt_name="query", dimensions=5)


@pytest.mark.parametrize("count", [0, 11])
@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_rows_line_up_across_batches(folder, tmp_path, monkeypatch, suffix, count):
    monkeypatch.setattr("zoo.cli.embed._BATCH_TEXTS", 4)
    texts = [letter * (index % 4 + 1) for index, letter in enumerate("abcdefghijk"[:count])]
    output = tmp_path / f"v{suffix}"
    embed(folder, "-i", written(tmp_path / "a.txt", "\n".join(texts)), "-o", output, "--allow-empty")
    check(np.load(output) if suffix == ".npy" else load_file(output)["embeddings"], folder, texts)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_blank_line_with_tokens_keeps_its_row(folder, tmp_path):
    out = embed(folder, "-i", written(tmp_path / "a.txt", "a\n\nb\n"))
    check(printed(out), folder, ["a", "", "b"])


def test_a_failure_names_its_line_and_leaves_the_old_output(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.cli.embed._BATCH_TEXTS", 2)
    file = written(tmp_path / "a.txt", "a\nb\nc\nfar too long\n")
    output = written(tmp_path / "v.npy", "old")
    with pytest.raises(ValueError, match="line 4 of .*a.txt has 12 tokens, past the limit of 8"):
        embed(folder, "-i", file, "-o", output, "--no-truncate")
    with pytest.raises(ValueError, match="holds no texts; pass --allow-empty"):
        embed(folder, "-i", written(file, ""), "-o", output)
    assert output.read_text() == "old"
    assert set(tmp_path.iterdir()) == {file, output}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "either texts or --input"),
        (["a", "-i", "a.txt"], "either texts or --input"),
        (["a.txt"], "pass --input a.txt"),
        (["-i", "absent.txt"], "absent.txt"),
        (["-i", "a.txt", "--column", "body"], "plain text"),
        (["-i", "a.txt", "--format", "xml"], "not 'xml'"),
        (["-i", "a.txt", "--delimiter", ";"], "is for CSV"),
        (["-i", "a.txt", "--format", "csv", "--delimiter", "semicolon"], "must be one character"),
        (["-i", "a.txt", "--encoding", "klingon"], "klingon"),
        (["a", "-o", "a.txt"], "must end in .npy or .safetensors"),
        (["a", "-o", "absent/v.npy"], "no folder absent"),
    ],
)
def test_mistakes_are_found_before_the_model_is_looked_for(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    written(Path("a.txt"), "a\n")
    with pytest.raises((ValueError, OSError), match=message):
        embed("./no-model", *args)


def test_memory_does_not_grow_with_the_file(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.cli.embed._BATCH_TEXTS", 16)

    def peak(lines):
        file = written(tmp_path / "a.txt", ("a" + " " * 8000 + "\n") * lines)
        tracemalloc.start()
        try:
            embed(folder, "-i", file, "-o", tmp_path / "v.npy")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(32)
    # The added texts take 4 MB. Python may grow a table of its own during one of the runs.
    assert min(peak(532), peak(532)) < few + 1_000_000


def test_standard_input(folder):
    reading, writing = os.pipe()
    stdin = os.dup(0)
    os.write(writing, b"a\nb c\n")
    os.close(writing)
    os.dup2(reading, 0)
    try:
        out = embed(folder, "-i", "-")
    finally:
        os.dup2(stdin, 0)
        os.close(stdin)
        os.close(reading)
    check(printed(out), folder, ["a", "b c"])
