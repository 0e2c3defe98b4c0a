"""`zoo embed`, and the files that it reads and writes."""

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
from zoo.data.files.texts import TextFile

TEXTS = ["a, b", 'say "é"', "c d"]
STRAY_QUOTES = 'id\ttext\n1\ta\n2\t"b\n3\tc 5"\n4\td\n'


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
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", 'a, b\nsay "é"\nc d\n', {}),
        ("a", '\ufeffa, b\r\nsay "é"\r\nc d', {}),
        ("a.txt", 'a, b\rsay "é"\rc d\r'.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.jsonl", '{"id": 1, "text": "a, b"}\n\n"say \\"\\u00e9\\""\n{"text": "c d"}\n\n', {}),
        (
            "a.log",
            "".join(json.dumps({"x": text}) + "\n" for text in TEXTS),
            {"format": "jsonl", "field": "x"},
        ),
        ("a.json", json.dumps([TEXTS[0], *({"text": text} for text in TEXTS[1:])], indent=1), {}),
        ("a.csv", 'id,text\n1,"a, b"\n2,"say ""é"""\n\n3,c d\n', {}),
        ("a.csv", 'sep=,\nid, "text"\n1, "a, b"\n2, "say ""é"""\n3, c d\n', {}),
        ("a.CSV", '\ufeff\r\n Text ;id\r\na, b;1\r\n"say ""é""";2\r\nc d;3\r\n  \r\n', {}),
        (
            "a.tsv",
            'id\tbody\n1\ta, b\n2\tsay "é"\n3\tc d'.encode("utf-16"),
            {"field": "body", "encoding": "utf-16"},
        ),
    ],
)
def test_texts_are_read_however_they_were_saved(tmp_path, name, content, options):
    assert [record.text for record in TextFile(written(tmp_path / name, content), **options)] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "a\n\n \nb\u2028c\x0cd\n\n", ["a", "", " ", "b\u2028c\x0cd", ""]),
        ("a.csv", 'id,text\n1,\n,\n2,"a\n\nb"\n', ["", "", "a\n\nb"]),
        ("a.csv", 'text\na\n""\n\nb\n', ["a", "", "b"]),
        ("a.csv", "text\n" + "a" * 200_000, ["a" * 200_000]),
        ("a.csv", "", []),
    ],
    ids=range(5),
)
def test_what_counts_as_a_record(tmp_path, name, content, texts):
    assert [record.text for record in TextFile(written(tmp_path / name, content))] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a\nb\n\xe9\n", "line 3 .* not utf-8 text"),
        ("a.txt", "a\nb".encode("utf-16-le"), "line 1 .* --encoding"),
        ("a.jsonl", '"a"\n\n{"text": "b"', "line 3 .* not JSON"),
        ("a.jsonl", "[" * 100_000, "line 1 .* not JSON"),
        ("a.jsonl", '"a"\n{"body": "b"}', r"line 2 .* no field 'text', only \['body'\]"),
        ("a.jsonl", '{"text": null}', "line 1 .* holds null"),
        ("a.json", '["a",\n 3]', "record 2 at line 2 .* holds 3"),
        ("a.tsv", STRAY_QUOTES, "line 3 .* each look like a record.* --no-quotes"),
        ("a.tsv", 'id\ttext\n1\t"Go" he said\n', "line 2 .* --no-quotes"),
        ("a.csv", "a\nb\n", "line 1 .* header with the column 'text'"),
        ("a.csv", "text,Text\na,b\n", "line 1 .* 2 columns"),
        ("a.csv", '\nid,text\n1,"a\nb"\n2,c,d\n', "line 5 .* 3 fields, but the header has 2"),
        ("a.csv", "id,text\n1\n", "line 2 .* 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3 .* not valid CSV"),
    ],
    ids=range(14),
)
def test_a_bad_record_is_reported_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        list(TextFile(written(tmp_path / name, content)))


@pytest.mark.filterwarnings("error")
def test_quotes_that_may_be_strays_are_refused_and_an_option_settles_it(tmp_path):
    def texts(name, content, **options):
        return [record.text for record in TextFile(written(tmp_path / name, content), **options)]

    assert texts("a.tsv", STRAY_QUOTES, quotes=False) == ["a", '"b', 'c 5"', "d"]
    assert texts("a.tsv", STRAY_QUOTES, quotes=True) == ["a", "b\n3\tc 5", "d"]
    assert texts("a.tsv", 'id\ttext\n1\t"a\nb"\n') == ["a\nb"]
    for name, content in [("a.tsv", 'text\n"a\nb"\n'), ("a.csv", 'id,text\n1,"a\n2,b"\n')]:
        with pytest.raises(ValueError, match="line 2 .* --no-quotes, or else --quotes"):
            texts(name, content)
        assert len(texts(name, content, quotes=True)) == 1
        assert len(texts(name, content, quotes=False)) == 2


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
    texts, output = (
        [letter * (index % 4 + 1) for index, letter in enumerate("abcdefghijk"[:count])],
        tmp_path / f"v{suffix}",
    )
    embed(folder, "-i", written(tmp_path / "a.txt", "\n".join(texts)), "-o", output, "--allow-empty")
    check(np.load(output) if suffix == ".npy" else load_file(output)["embeddings"], folder, texts)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_blank_line_with_tokens_keeps_its_row(folder, tmp_path):
    out = embed(folder, "-i", written(tmp_path / "a.txt", "a\n\nb\n"))
    check(printed(out), folder, ["a", "", "b"])


def test_a_failure_names_its_line_and_leaves_the_old_output(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.cli.embed._BATCH_TEXTS", 2)
    file, output = written(tmp_path / "a.txt", "a\nb\nc\nfar too long\n"), written(tmp_path / "v.npy", "old")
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
    (reading, writing), own = os.pipe(), os.dup(0)
    os.write(writing, b"a\nb c\n")
    os.close(writing)
    os.dup2(reading, 0)
    try:
        out = embed(folder, "-i", "-")
    finally:
        os.dup2(own, 0)
        os.close(own)
        os.close(reading)
    check(printed(out), folder, ["a", "b c"])
