"""A GGUF file's tokens: their types as llama.cpp corrects them, their roles, and which end generation."""

from enum import IntEnum
from typing import Any

from loaders.files.fields import Fields

PREFIX = "tokenizer.ggml."


class TokenType(IntEnum):
    """Numbered as in SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# The keys that may give a role's id, without `_token_id`. The first that is set counts.
ROLE_KEYS = {
    **{role: (role,) for role in ("bos", "eos", "eot", "eom", "unknown", "padding")},
    "separator": ("seperator",),  # as the format spells it
    "fim_prefix": ("prefix", "fim_pre"),
    "fim_suffix": ("suffix", "fim_suf"),
    "fim_middle": ("middle", "fim_mid"),
    "fim_padding": ("fim_pad",),
    "fim_repository": ("fim_rep",),
    "fim_separator": ("fim_sep",),
}
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "separator": 102},
}
_FALCON_END = 11  # llama.cpp's guess at both ends of a text for byte pairs; in most vocabularies, a comma

# Where a file gives no id for one of these roles, a token that is spelt so has it.
ROLE_SPELLINGS = {
    "fim_prefix": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>"),
        *("<PRE>", "▁<PRE>", "<|code_prefix|>", "<|prefix|>"),
    ),
    "fim_suffix": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>"),
        *("<SUF>", "▁<SUF>", "<|code_suffix|>", "<|suffix|>"),
    ),
    "fim_middle": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>"),
        *("<MID>", "▁<MID>", "<|code_middle|>", "<|middle|>"),
    ),
    "fim_padding": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_repository": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_separator": ("<|file_sep|>",),
}
_STOPPING_ROLES = ("eos", "eot", "eom", "fim_padding", "fim_repository", "fim_separator")
# A file seldom names more than one end, so the others are known by their spelling, whatever their type.
STOP_SPELLINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<｜end▁of▁sentence｜>", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
)
# These part a reply of gpt-oss into channels, which would run together if the text left them out.
CHANNEL_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_CHANNEL_STOPS = [{end, call} for end in ("<|return|>", "<|flush|>") for call in ("<|call|>", "<|calls|>")]
_HTML_TAG_STOPS = {"<|tool_response>", "<|plamo:eos|>"}  # beside one of these, </s> is a tag of HTML

_JINA_NAMES = ("jina-v2-de", "jina-v2-es", "jina-v2-code")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    """`fields` is all of a file's metadata. `roles` has the id of each role that some token has."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.model = fields.text(f"{PREFIX}model")
        self.tokens: list[str] = list(fields.listed(f"{PREFIX}tokens"))
        if not self.tokens:
            raise fields.lacking(f"{PREFIX}tokens")
        self.types: list[int] = self.per_token("token_type", TokenType.NORMAL.value, (int,))
        for token, text in enumerate(self.tokens):
            if not text:
                self.tokens[token] = f"[EMPTY_{token}]"
        self.ids = {text: token for token, text in enumerate(self.tokens)}
        self.roles = self._usual_roles() | self._stated_roles()
        self._find_roles_by_spelling()
        self.stops = self._find_stops()

    def per_token(self, key: str, default: Any, types: tuple[type, ...]) -> list[Any]:
        """A copy of an array that has a number for each token."""
        values = self.fields.typed(PREFIX + key, [default] * len(self.tokens), (list,), "an array")
        if len(values) < len(self.tokens) or type(values[0]) not in types:
            raise self.fields.wrong(PREFIX + key, f"a number for each of its {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    def flag(self, key: str, default: bool = False) -> bool:
        return self.fields.flag(PREFIX + key, default)

    def added_tokens(self) -> dict[int, dict[str, Any]]:
        """The tokens that are found in a text before it is split, as transformers describes them."""
        name = self.fields.text("general.name", "").lower()
        is_phi3 = "phi-3" in name or "phi3" in name
        # Converters now put a space in that name, and then only the architecture tells.
        is_phi3 |= self.model == "llama" and self.fields.get("general.architecture") == "phi3"
        mask = None
        if self.fields.get(f"{PREFIX}pre") in _JINA_NAMES:
            mask = "<mask>"
        elif "modern-bert" in name:
            mask = "[MASK]"
        added = {}
        for token, kind in enumerate(self.types):
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
                text = self.tokens[token]
                added[token] = {
                    "content": text,
                    "special": kind != TokenType.USER_DEFINED,
                    "normalized": False,
                    "single_word": False,
                    "lstrip": text == mask,
                    "rstrip": is_phi3 and text not in _PHI3_UNSTRIPPED,
                }
        return added

    def _usual_roles(self) -> dict[str, int]:
        if self.model == "gpt2" and self.types[_FALCON_END : _FALCON_END + 1] == [TokenType.CONTROL]:
            return {"bos": _FALCON_END, "eos": _FALCON_END}
        usual = _USUAL_IDS.get(self.model, {})
        return {role: token for role, token in usual.items() if token < len(self.tokens)}

    def _stated_roles(self) -> dict[str, int]:
        """An id beyond the vocabulary, which is how converters write "none", states nothing."""
        roles: dict[str, int] = {}
        for role, keys in ROLE_KEYS.items():
            for key in keys:
                token = self.fields.typed(f"{PREFIX}{key}_token_id", -1, (int,), "a token's id")
                if 0 <= token < len(self.tokens):
                    roles.setdefault(role, token)
        return roles

    def _spelt(self, spellings: tuple[str, ...]) -> list[int]:
        return sorted(self.ids[text] for text in spellings if text in self.ids)

    def _find_roles_by_spelling(self) -> None:
        for role, spellings in ROLE_SPELLINGS.items():
            found = self._spelt(spellings)
            if found and role not in self.roles:
                self.roles[role] = found[0]
                self.types[found[0]] = TokenType.CONTROL

    def _find_stops(self) -> list[int]:
        """The end of a text comes first. Corrects the types of the tokens that it knows by spelling."""
        spelt = self._spelt(STOP_SPELLINGS)
        named = [self.roles[role] for role in _STOPPING_ROLES if role in self.roles]
        # llama.cpp stops at any </s>, but for Qwen and Gemma it is a tag of HTML, and their files say so.
        tag = self.ids.get("</s>")
        if tag is not None and tag not in named and self.types[tag] != TokenType.CONTROL:
            spelt.remove(tag)
        for token in spelt:
            self.types[token] = TokenType.CONTROL
        for token in self._spelt(CHANNEL_MARKS):
            self.types[token] = TokenType.USER_DEFINED
        stops = {self.tokens[token]: token for token in (*named, *spelt)}
        if "<|end|>" in stops and any(pair <= stops.keys() for pair in _CHANNEL_STOPS):
            self.types[stops.pop("<|end|>")] = TokenType.USER_DEFINED  # it closes only one channel
        if "</s>" in stops and _HTML_TAG_STOPS & stops.keys():
            self.types[stops.pop("</s>")] = TokenType.NORMAL
        return list(stops.values())
