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


# The keys that may give a role's id, without the prefix and `_token_id`. The first that is set counts.
# "fim" stands for fill-in-the-middle, "eot" for the end of a turn and "eom" for the end of a message.
_ROLE_KEYS = {
    "bos": ("bos",),
    "eos": ("eos",),
    "eot": ("eot",),
    "eom": ("eom",),
    "unknown": ("unknown",),
    "padding": ("padding",),
    "separator": ("seperator",),  # as the format spells it
    "fim_prefix": ("prefix", "fim_pre"),
    "fim_suffix": ("suffix", "fim_suf"),
    "fim_middle": ("middle", "fim_mid"),
    "fim_padding": ("fim_pad",),
    "fim_repository": ("fim_rep",),
    "fim_separator": ("fim_sep",),
}
# For each kind of tokenizer, the ids that hold where a file states none.
_DEFAULT_ROLE_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "separator": 102},
}
# For BPE, llama.cpp takes Falcon's id as the default for both BOS and EOS. In most vocabularies that token is
# a comma, so zoo takes it only if it is a control token.
_FALCON_EOS = 11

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
# A file seldom names more than one stop token, so the others are known by spelling, whatever their type.
STOP_SPELLINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<｜end▁of▁sentence｜>", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
)
# These divide a reply of gpt-oss into channels, which would run together if the text left them out.
_CHANNEL_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# A model that writes channels is known by having a stop token from each of these two sets.
_CHANNEL_REPLY_ENDS = {"<|return|>", "<|flush|>"}
_CHANNEL_CALL_ENDS = {"<|call|>", "<|calls|>"}
# In a vocabulary with one of these stop tokens, </s> is only a tag of HTML.
_STOPS_THAT_REPLACE_HTML_TAG = {"<|tool_response>", "<|plamo:eos|>"}

_JINA_PRE_TOKENIZERS = ("jina-v2-de", "jina-v2-es", "jina-v2-code")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    """The tokens in a file's metadata, `fields`, with the corrections that llama.cpp makes when it loads."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.model = fields.text(f"{PREFIX}model")  # the kind of tokenizer, such as "llama" or "gpt2"
        texts = fields.listed(f"{PREFIX}tokens")
        if not texts:
            raise fields.lacking(f"{PREFIX}tokens")
        self.tokens: list[str] = [text or f"[EMPTY_{token}]" for token, text in enumerate(texts)]
        self.ids = {text: token for token, text in enumerate(self.tokens)}
        self.types: list[int] = self.per_token("token_type", TokenType.NORMAL.value, (int,))
        # The id of the token in each role, such as "bos". A role that no token has is left out.
        self.roles = self._default_roles() | self._stated_roles()
        self._assign_roles_by_spelling()
        # The tokens that end generation, beginning with the EOS token.
        self.stops = self._find_stops_and_correct_types()

    def per_token(self, key: str, default: Any, number_types: tuple[type, ...]) -> list[Any]:
        """A copy of an array that has a number for each token. If it is absent, each has the `default`."""
        count = len(self.tokens)
        values = self.fields.typed(PREFIX + key, [default] * count, (list,), "an array")
        if len(values) < count or type(values[0]) not in number_types:
            raise self.fields.wrong(PREFIX + key, f"a number for each of its {count} tokens")
        return values[:count]

    def flag(self, key: str, default: bool = False) -> bool:
        return self.fields.flag(PREFIX + key, default)

    def added_tokens(self) -> dict[int, dict[str, Any]]:
        """The tokens that are found in a text before it is split, as transformers describes them."""
        is_phi3 = self._is_phi3()
        mask_text = self._mask_that_strips_space()
        added = {}
        for token, token_type in enumerate(self.types):
            if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
                text = self.tokens[token]
                added[token] = {
                    "content": text,
                    "special": token_type != TokenType.USER_DEFINED,
                    "normalized": False,
                    "single_word": False,
                    "lstrip": text == mask_text,
                    "rstrip": is_phi3 and text not in _PHI3_UNSTRIPPED,
                }
        return added

    def _is_phi3(self) -> bool:
        """Phi-3's added tokens swallow the space after them. No key says so, and llama.cpp goes by name."""
        name = self.fields.text("general.name", "").lower()
        if "phi-3" in name or "phi3" in name:
            return True
        # Some converters write the name as "Phi 3", and then only the architecture tells.
        return self.model == "llama" and self.fields.get("general.architecture") == "phi3"

    def _mask_that_strips_space(self) -> str | None:
        """The text of the mask token, for the models in which it swallows the space before it."""
        if self.fields.get(f"{PREFIX}pre") in _JINA_PRE_TOKENIZERS:
            return "<mask>"
        if "modern-bert" in self.fields.text("general.name", "").lower():
            return "[MASK]"
        return None

    def _default_roles(self) -> dict[str, int]:
        count = len(self.tokens)
        if self.model == "gpt2" and count > _FALCON_EOS and self.types[_FALCON_EOS] == TokenType.CONTROL:
            return {"bos": _FALCON_EOS, "eos": _FALCON_EOS}
        defaults = _DEFAULT_ROLE_IDS.get(self.model, {})
        return {role: token for role, token in defaults.items() if token < count}

    def _stated_roles(self) -> dict[str, int]:
        """An id beyond the vocabulary is ignored, since that is how converters write "none"."""
        roles: dict[str, int] = {}
        for role, keys in _ROLE_KEYS.items():
            for key in keys:
                token = self.fields.typed(f"{PREFIX}{key}_token_id", -1, (int,), "a token's id")
                if 0 <= token < len(self.tokens):
                    roles.setdefault(role, token)
        return roles

    def _ids_of(self, spellings: tuple[str, ...]) -> list[int]:
        """The ids of those spellings that are tokens, lowest first."""
        return sorted(self.ids[text] for text in spellings if text in self.ids)

    def _assign_roles_by_spelling(self) -> None:
        for role, spellings in ROLE_SPELLINGS.items():
            candidates = self._ids_of(spellings)
            if candidates and role not in self.roles:
                token = candidates[0]
                self.roles[role] = token
                self.types[token] = TokenType.CONTROL

    def _find_stops_and_correct_types(self) -> list[int]:
        """A token that is known by its spelling gets the type that goes with it, whatever the file says."""
        by_role = [self.roles[role] for role in _STOPPING_ROLES if role in self.roles]
        by_spelling = self._ids_of(STOP_SPELLINGS)
        # llama.cpp stops at any </s>, but for Qwen and Gemma it is a tag of HTML, and their files say so.
        html_tag = self.ids.get("</s>")
        if html_tag is not None and html_tag not in by_role and self.types[html_tag] != TokenType.CONTROL:
            by_spelling.remove(html_tag)
        for token in by_spelling:
            self.types[token] = TokenType.CONTROL
        for token in self._ids_of(_CHANNEL_MARKS):
            self.types[token] = TokenType.USER_DEFINED

        stops = {self.tokens[token]: token for token in (*by_role, *by_spelling)}
        has_channels = stops.keys() & _CHANNEL_REPLY_ENDS and stops.keys() & _CHANNEL_CALL_ENDS
        if has_channels and "<|end|>" in stops:
            channel_end = stops.pop("<|end|>")  # it closes only one channel, and the reply goes on
            self.types[channel_end] = TokenType.USER_DEFINED
        if stops.keys() & _STOPS_THAT_REPLACE_HTML_TAG and "</s>" in stops:
            html_tag = stops.pop("</s>")
            self.types[html_tag] = TokenType.NORMAL
        return list(stops.values())
