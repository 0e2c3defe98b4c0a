"""Single tokens as log-probs name them."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
# A bare vocabulary spells its pieces in Latin-1, which agrees with the byte-level alphabet where they meet.
_BYTES = {chr(byte): byte for byte in range(256)}
_BYTES |= {character: byte for byte, character in bytes_to_unicode().items()}


class TokenTexts:
    """`tokenizer` is transformers', or None."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = {} if tokenizer is None else tokenizer.added_tokens_decoder
        self.special = {token: entry.content for token, entry in added.items() if entry.special}
        self.spelling = cache(self._spelling)
        # A token is decoded after another, as a leading space may be dropped otherwise.
        self._context = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        """With special tokens spelt out."""
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, data = self.spelling(token)
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

    def by_name(self, logprobs: Mapping[int, float]) -> dict[str, float]:
        """Of tokens that are spelt alike, the first keeps the name."""
        named: dict[str, float] = {}
        for token, logprob in logprobs.items():
            text = self.spelling(token)[0]
            named[f"token_id:{token}" if text in named else text] = finite(logprob)
        return named

    def _spelling(self, token: int) -> tuple[str, bytes]:
        """Its name and its bytes. One that is only part of a character is named by its bytes."""
        if token in self.special:
            return self.special[token], self.special[token].encode()
        text = self.decode([*self._context, token]).removeprefix(self.decode(self._context))
        if not text:
            return f"token_id:{token}", b""
        data = text.encode()
        if "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                data = bytes.fromhex(piece[3:5])
            elif set(piece) <= _BYTES.keys():
                data = bytes(_BYTES[character] for character in piece)
        if data != text.encode():
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return text, data


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
