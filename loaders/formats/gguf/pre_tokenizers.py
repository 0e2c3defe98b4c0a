"""How a text is cut into words before BPE merges anything, by the name in `tokenizer.ggml.pre`.

A GGUF file holds only that name, and llama.cpp holds the patterns. Its regular expressions cannot tell upper
case from lower, so it approximates some of them. The patterns here are those that the models were trained on.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """What one name stands for."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is a token is taken whole
    adds_bos: bool = False  # the default, for a file that does not say
    is_byte_level: bool = True  # if not, BPE merges characters, and spaces are spelt as in SentencePiece
    normalizes_to_nfc: bool = False


# The parts that the patterns share.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or punctuation that may begin a word
_LETTERS = rf"{_LEAD}\p{{L}}+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_PUNCTUATION_AND_BREAKS = rf"{_PUNCTUATION}[\r\n]*"
_PUNCTUATION_AND_SLASHES = rf"{_PUNCTUATION}[\r\n/]*"
_SPACES = r"\s+(?!\S)|\s+"
_BREAKS = r"\s*[\r\n]+"
_LINES = r"[^\n]+|\n+"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _any_of(*alternatives: str) -> str:
    return "|".join(alternatives)


def _words(*alternatives: str) -> str:
    """A pattern in the shape of GPT-4's: these alternatives, then line breaks, then spaces."""
    return _any_of(*alternatives, _BREAKS, _SPACES)


def _cased(ending: str = f"{_CONTRACTIONS}?", upper: str = _UPPER, lower: str = _LOWER) -> str:
    """Words that end where lower case gives way to upper. `upper` and `lower` are character classes."""
    return _any_of(f"{_LEAD}[{upper}]*[{lower}]+{ending}", f"{_LEAD}[{upper}]+[{lower}]*{ending}")


# The patterns of particular models.
_GPT2 = _any_of(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+", _PUNCTUATION, _SPACES)
_LLAMA3 = _words(_CONTRACTIONS, _LETTERS, _THREE_DIGITS, _PUNCTUATION_AND_BREAKS)
_QWEN2 = _words(_CONTRACTIONS, _LETTERS, _DIGIT, _PUNCTUATION_AND_BREAKS)
_QWEN35 = _words(_CONTRACTIONS, rf"{_LEAD}[\p{{L}}\p{{M}}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_GPT4O = _words(_cased(), _THREE_DIGITS, _PUNCTUATION_AND_SLASHES)
_TEKKEN = _words(_cased(ending=""), _DIGIT, _PUNCTUATION_AND_SLASHES)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_NOT_HAN = r"&&[^\p{Han}]"
_KIMI_LETTERS = _cased(upper=_UPPER + _NOT_HAN, lower=_LOWER + _NOT_HAN)
_KIMI = _words(r"\p{Han}+", _KIMI_LETTERS, _THREE_DIGITS, _PUNCTUATION_AND_BREAKS)
_GRANITE_LETTERS = _cased(upper=r"\p{L}\p{M}&&[^a-z]", lower=r"\p{L}\p{M}&&[^A-Z]")
_GRANITE = _words(_GRANITE_LETTERS, _THREE_DIGITS, _PUNCTUATION_AND_SLASHES)
# Jais 2 cuts a run of spaces into lengths that are powers of two, from 512 down.
_JAIS_SPACES = _any_of(*(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")
_JAIS2 = _any_of(_CONTRACTIONS, _LETTERS, _THREE_DIGITS, _PUNCTUATION_AND_BREAKS, _BREAKS, _JAIS_SPACES)
_LAST_BREAK = r"\s*[\r\n]"
_EXAONE_PHRASES = rf"{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+"
_EXAONE_MOE = _any_of(
    _CONTRACTIONS, _EXAONE_PHRASES, _DIGIT, rf"{_PUNCTUATION}[\r\n/]?", _LAST_BREAK, _SPACES
)
_BAILING = _any_of(_CONTRACTIONS, _LETTERS, _DIGIT, _PUNCTUATION_AND_BREAKS, _LAST_BREAK, _SPACES)
_CHAMELEON = (r"<sentinel:[0-9]+>", r"IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]")

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK3_LETTERS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK3 = _words(_DEEPSEEK3_LETTERS, r" ?[\p{P}\p{S}]+[\r\n]*")
_SPARK = _any_of(_DEEPSEEK3_LETTERS, r" ?[\p{P}\p{S}]+|[\r\n]", _SPACES)
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
# Most of the letters that have a case. DeepSeek's tokenizer lists them, from an older version of Unicode.
_DEEPSEEK_LETTERS = (
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481"
    "\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf"
    "\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d"
    "\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4"
    "\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107"
    "\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17"
    "\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)
_YOUTU_SCRIPTS = _any_of(
    "[\uac00-\ud7a3\u3131-\u318e]+",
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+",
    "[\u3105-\u312f]+",
    _HAN_AND_KANA,
)
_AFMOE_THOUSANDS = r"(?<=\p{N})(?=(?:\p{N}{3})*(?!\p{N}))"
_AFMOE_SCRIPTS = (
    "[\u1000-\u109f\u1100-\u11ff\u0e40-\u0eff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    "\u4e00-\ufaff\uff65-\uff9f]+"
)

# Each key holds all the names that stand for one pre-tokenizer.
_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum modern-bert roberta-bpe exaone4": PreTokenizer((_GPT2,)),
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "mpt olmo jais trillion granite-docling": PreTokenizer((_GPT2,)),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "chameleon": PreTokenizer((*_CHAMELEON, _GPT2), adds_bos=True),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "minicpm5": PreTokenizer(
        (_THREE_DIGITS, _words(_CONTRACTIONS, _LETTERS, _DIGITS, _PUNCTUATION_AND_BREAKS)), ignore_merges=True
    ),
    "jais-2": PreTokenizer((_JAIS2,)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), normalizes_to_nfc=True),
    "kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "laguna": PreTokenizer((_LINES, _QWEN2)),
    "ufakzeka": PreTokenizer((_words(_LETTERS, _DIGIT, _PUNCTUATION_AND_BREAKS),)),
    "seed-coder": PreTokenizer((_words(_CONTRACTIONS, _LETTERS, _DIGIT, _PUNCTUATION),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_BAILING,)),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "tekken": PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "granite-embed-multi-97m": PreTokenizer((_GRANITE,), ignore_merges=True),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "youtu": PreTokenizer(
        (_YOUTU_SCRIPTS, _words(_cased(), _DIGIT, _PUNCTUATION_AND_SLASHES)), ignore_merges=True
    ),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "superbpe": PreTokenizer((_DIGITS, r"(?=(?:\d{3})+(?!\d))")),
    "poro-chat bloom gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_SCRIPTS, _DIGITS)
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "spark2_5": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT)),
    "afmoe": PreTokenizer((_AFMOE_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    "gemma4 granite-embed-multi-311m": PreTokenizer((_LINES,), adds_bos=True, is_byte_level=False),
    "sarvam-moe": PreTokenizer((_LINES,), is_byte_level=False),
}
PRE_TOKENIZERS: dict[str, PreTokenizer] = {}
for _names, _pre_tokenizer in _BY_NAMES.items():
    PRE_TOKENIZERS.update(dict.fromkeys(_names.split(), _pre_tokenizer))
