import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from zoo.client.generation.output import OutputBuilder
from zoo.text.detokenizer import Detokenizer

WORD = 256


def byte_level(ids):
    return b"".join(b" word" if token == WORD else bytes([token]) for token in ids).decode(errors="replace")


def _byte_fallback():
    """As in Llama 2: the first space is dropped, and a run of bytes is all broken if any part of it is."""
    tokenizer = Tokenizer(models.BPE({**{f"<0x{byte:02X}>": byte for byte in range(256)}, "▁word": WORD}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.decode


DECODERS = [byte_level, _byte_fallback()]
PARTS = st.lists(st.sampled_from(["a", "é", "😀", "\ufffd", "語", " word", "\n"]), max_size=40)


def encoded(parts):
    return [token for part in parts for token in ([WORD] if part == " word" else part.encode())]


@given(st.sampled_from(DECODERS), PARTS, PARTS)
def test_text_only_grows_and_never_by_a_broken_character(decode, prompt, parts):
    detokenizer, whole = Detokenizer(decode, [WORD, *encoded(prompt)]), "".join(parts)
    for token in encoded(parts):
        detokenizer.add(token)
        assert whole.startswith(detokenizer.text)
    detokenizer.finish()
    assert detokenizer.text == whole


@pytest.mark.parametrize("decode", DECODERS)
def test_a_run_of_genuine_replacement_characters_does_not_stall(decode):
    detokenizer = Detokenizer(decode, [WORD])
    for token in encoded("\ufffd" * 20):
        detokenizer.add(token)
    assert len(detokenizer.text) >= 17


@given(
    st.text("abc", max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=3), min_size=1, max_size=2),
    st.integers(1, 5),
)
def test_an_output_ends_at_its_first_stop_text_however_its_tokens_arrive(text, stops, stride):
    builder, shown = OutputBuilder(byte_level, [WORD], stops), ""
    for start in range(0, len(text) + 1, stride):
        ids = encoded(text[start : start + stride])
        builder.add(ids, [0.0] * len(ids), 0, "length" if start + stride > len(text) else "")
        shown += builder.since(0, len(shown))[0].text
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    expected = (
        text if end is None else text[: min(end - len(stop) for stop in stops if text[:end].endswith(stop))]
    )
    assert shown == builder.output.text == expected
    assert builder.output.token_ids == encoded(text[:end])
    assert builder.output.finish_reason == ("length" if end is None else "stop")


def _silent(ids):
    return byte_level([token for token in ids if token <= WORD])


@pytest.mark.parametrize("decode", [*DECODERS, _silent])
@pytest.mark.parametrize("run", [[0x80], [0xF0, 0x9F], list("\ufffd".encode()), [WORD + 1]])
def test_broken_or_silent_tokens_cost_no_more_as_they_go_on(decode, run):
    if decode is byte_level and max(run) > WORD:
        decode = _silent
    longest = []
    detokenizer = Detokenizer(lambda ids: longest.append(len(ids)) or decode(ids), [WORD])
    tokens = [*run * 200, WORD, *b"end"]
    for token in tokens:
        detokenizer.add(token)
    assert max(longest) < 40
    detokenizer.finish()
    assert detokenizer.text == decode([WORD, *tokens])[len(decode([WORD])) :]
