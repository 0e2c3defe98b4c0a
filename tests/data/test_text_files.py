"""Reading texts from files as users save them: rightly, or with an error that names the cause and the fix."""

import json

import pytest

from zoo.data.files.texts import TextFile

TEXTS = ["a, b", 'say "é"', "c d"]
STRAY_QUOTES = 'id\ttext\n1\ta\n2\t"b\n3\tc 5"\n4\td\n'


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
        ("a.csv", 'id, "text"\n1, "a, b"\n2, "say ""é"""\n3, c d\n', {"delimiter": ", "}),
        ("a.csv", 'id\ttext\n1\ta, b\n2\tsay "é"\n3\tc d', {"delimiter": "tab"}),
        ("a.txt", '\ufeffa, b\n\ufeffsay "é"\nc d', {"encoding": "utf-8"}),
        ("a.CSV", '\ufeff\r\n Text ;id\r\na, b;1\r\n"say ""é""";2\r\nc d;3\r\n  \r\n', {"delimiter": ";"}),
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
        ("a.json", '["a",\n 3]', "record 2 of .* holds 3"),
        ("a.tsv", STRAY_QUOTES, "line 3 .* each look like a record.* --no-quotes"),
        ("a.tsv", 'id\ttext\n1\t"Go" he said\n', "line 2 .* --no-quotes"),
        ("a.csv", "a\nb\n", "line 1 .* header with the column 'text'"),
        ("a.csv", "text,Text\na,b\n", "line 1 .* 2 columns"),
        ("a.csv", '\nid,text\n1,"a\nb"\n2,c,d\n', "line 5 .* 3 fields, but the header has 2"),
        ("a.csv", "id,text\n1\n", "line 2 .* 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3 .* not valid CSV"),
        ("a.csv", "id;text\n1;a\n", r"line 1 .* has \['id;text'\].* --delimiter"),
        ("a.csv", '"id";"text"\n1;"a"\n', "line 1 .* --delimiter"),
        ("a.tsv", "id,text\n1,a\n", "line 1 .* --delimiter"),
        ("a.csv", "sep=;\nid;text\n1;a\n", "line 1 .* remove what stands above"),
        ("a.csv", 'id, text\n1, "a"\n', "line 1 .* --delimiter ', '"),
        ("a.csv", "text\na, b\n", "line 2 .* 2 fields.* --delimiter"),
    ],
    ids=range(20),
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
