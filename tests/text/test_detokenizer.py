"""Streamed text only grows, by whole characters, and ends at the first stop text."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from zoo.client.generation.output import OutputBuilder
from zoo.text.detokenizer import Detokenizer

WORD = 256  # the one token that is not a byte; those above it have no text


def byte_level(ids):
    return b"".join(b" word" if token == WORD else bytes([token]) for token in ids).decode(errors="replace")


def _byte_fallback():
    """As in Llama 2: the first space is dropped, and a run of bytes is all broken if any part of it is."""
    byte_tokens = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(byte_tokens | {"▁word": WORD}, merges=[]))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.decode


DECODERS = [byte_level, _byte_fallback()]
PARTS = st.lists(st.sampled_from(["a", "é", "😀", "\ufffd", "語", " word", "\n"]), max_size=40)


def encoded(parts):
    ids = []
    for part in parts:
        ids += [WORD] if part == " word" else part.encode()
    return ids


def up_to_first_stop(text, stops):
    """The text before the first stop text to be completed, and where that one ends, or None."""
    for end in range(len(text) + 1):
        lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
        if lengths:
            return text[: end - max(lengths)], end
    return text, None


@given(st.sampled_from(DECODERS), PARTS, PARTS)
@example(DECODERS[1], ["\ufffd"] * 9, [" word"])
@example(DECODERS[1], ["a"], list("aaa\ufffd\naaaa\ufffd\ufffd" + "a" * 29))
def test_text_only_grows_and_never_by_a_broken_character(decode, prompt, parts):
    detokenizer = Detokenizer(decode, [WORD, *encoded(prompt)])
    whole = "".join(parts)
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
    builder = OutputBuilder(byte_level, [WORD], stops)
    shown = ""
    for start in range(0, len(text) + 1, stride):
        ids = encoded(text[start : start + stride])
        builder.add(ids, [0.0] * len(ids), 0, "length" if start + stride > len(text) else "")
        shown += builder.since(0, len(shown))[0].text
    expected, end = up_to_first_stop(text, stops)
    assert shown == builder.output.text == expected
    assert builder.output.token_ids == encoded(text[:end])
    assert builder.output.finish_reason == ("length" if end is None else "stop")


def _with_silent_tokens(ids):
    return byte_level([token for token in ids if token <= WORD])


@pytest.mark.parametrize("decode", [*DECODERS, _with_silent_tokens])
@pytest.mark.parametrize("run", [[0x80], [0xF0, 0x9F], list("\ufffd".encode()), [WORD + 1]])
def test_broken_or_silent_tokens_cost_no_more_as_they_go_on(decode, run):
    if decode is byte_level and max(run) > WORD:
        decode = _with_silent_tokens
    window_lengths = []

    def recording_decode(ids):
        window_lengths.append(len(ids))
        return decode(ids)

    detokenizer = Detokenizer(recording_decode, [WORD])
    tokens = [*run * 200, WORD, *b"end"]
    for token in tokens:
        detokenizer.add(token)
    assert max(window_lengths) < 40
    detokenizer.finish()
    assert detokenizer.text == decode([WORD, *tokens])[len(decode([WORD])) :]
