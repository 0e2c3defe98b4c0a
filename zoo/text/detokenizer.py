"""Text from tokens as they arrive."""

from collections.abc import Callable, Sequence
from os.path import commonprefix

Decode = Callable[[Sequence[int]], str]

_REPLACEMENT = "\ufffd"  # what a decoder writes for bytes that are not a whole character
_TOKENS_PER_CHARACTER = 4  # UTF-8 spreads a character over at most this many tokens
_KEPT_TOKENS = 12  # how much of its end a window keeps when it is shortened


class Detokenizer:
    """`text` is what the tokens add to a prompt. It only grows, and never by part of a character.

    A token's text depends on its neighbours: a decoder may drop a leading space, and a character may span
    several tokens. So each token is decoded in a short window, which is some context whose text is already
    known, followed by the new tokens. Once the new tokens decode cleanly, they become the next context.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self.decode = decode
        self.text = ""
        self._window = _first_context(decode, prompt)
        self._context_tokens = len(self._window)
        self._known_characters = len(decode(self._window))  # those of the window's text that are not new
        self._broken_run = 0  # after how many tokens in a row the text has ended in a broken character

    def add(self, token: int) -> None:
        self._window.append(token)
        window_text = self.decode(self._window)
        if window_text.endswith(_REPLACEMENT):
            self._broken_run += 1
            self._accept(self._settled_part(window_text))
        else:
            self._broken_run = 0
            self._accept(window_text)
            self._advance_window()
        if len(self._window) - self._context_tokens > 2 * _KEPT_TOKENS and self._can_shorten(window_text):
            self._shorten_window(window_text)

    def finish(self, tokens: Sequence[int] = ()) -> None:
        """Add the last tokens at once, and whatever text was held back."""
        self._window += tokens
        self._accept(self.decode(self._window))

    def _accept(self, window_text: str) -> None:
        self.text += window_text[self._known_characters :]
        self._known_characters = max(self._known_characters, len(window_text))

    def _settled_part(self, window_text: str) -> str:
        """The start of a text with a broken ending, up to where later tokens could still change it."""
        # One of the last few cuts between tokens lies between characters, so what all agree on is final.
        first_cut = max(len(self._window) - _TOKENS_PER_CHARACTER + 1, 0)
        shorter_texts = [self.decode(self._window[:cut]) for cut in range(first_cut, len(self._window))]
        return commonprefix([window_text, *shorter_texts])[:-1]

    def _advance_window(self) -> None:
        """Make the new tokens the context, if they can serve as one."""
        new_tokens = self._window[self._context_tokens :]
        new_text = self.decode(new_tokens)
        if _is_context(new_text):
            self._window = new_tokens
            self._context_tokens = len(new_tokens)
            self._known_characters = len(new_text)

    def _can_shorten(self, window_text: str) -> bool:
        """False while the window may end within a character.

        Some decoders then show the whole run of bytes as broken, so that the text's length says nothing.
        """
        if not self._broken_run:
            return True
        pending_characters = len(window_text) - self._known_characters
        return self._broken_run >= _TOKENS_PER_CHARACTER and pending_characters <= _TOKENS_PER_CHARACTER

    def _shorten_window(self, window_text: str) -> None:
        """Drop the middle of a window that cannot advance, because its tokens are broken or have no text."""
        context = self._window[: self._context_tokens]
        windows = [context + self._window[-_KEPT_TOKENS - extra :] for extra in range(_TOKENS_PER_CHARACTER)]
        # A cut between characters breaks none of them, and so gives the fewest replacement characters.
        window = min(windows, key=lambda candidate: self.decode(candidate).count(_REPLACEMENT))
        shorter_text = self.decode(window)
        pending_text = window_text[self._known_characters :]
        if shorter_text.endswith(pending_text):
            self._window = window
            self._known_characters = len(shorter_text) - len(pending_text)


def _first_context(decode: Decode, prompt: Sequence[int]) -> list[int]:
    """A few of a prompt's tokens that can serve as context: if possible, its last ones."""
    for count in range(1, _TOKENS_PER_CHARACTER + 1):
        tail = list(prompt[-count:])
        if _is_context(decode(tail)):
            return tail
    if decode(tail).endswith(_REPLACEMENT):
        # Any earlier token with a whole text also shows the decoder that new tokens do not begin the text.
        for token in reversed(prompt):
            if _is_context(decode([token])):
                return [token]
    return []


def _is_context(text: str) -> bool:
    """Whether tokens with this text can serve as context: they begin and end with a whole character."""
    return bool(text) and _REPLACEMENT not in (text[0], text[-1])
