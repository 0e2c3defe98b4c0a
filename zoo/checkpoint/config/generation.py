"""The fields of a generation config. The groups below cover all that transformers' GenerationConfig has."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from loaders.formats.gguf.generation import REFUSED_FIELDS as GGUF_SAMPLERS
from zoo.definition.family import Family

FOLLOWED = (
    *("max_new_tokens", "max_length", "min_new_tokens", "stop_strings", "eos_token_id", "do_sample"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
)
_OFF: tuple[Any, ...] = (None, 0, [], {})
# These would change the tokens. Each has the values at which it does not.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["num_beams", "typical_p", "encoder_repetition_penalty"], (*_OFF, 1)),
    **dict.fromkeys(["min_length", "exponential_decay_length_penalty"], _OFF),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], _OFF),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "dola_layers"], _OFF),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"], _OFF),
    **dict.fromkeys(["constraints", "force_words_ids", "token_healing"], _OFF),
    "force_bos_token_to_be_generated": _OFF,
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "watermarking_config"], (None,)),
    "guidance_scale": (None, 1),
    **dict.fromkeys(GGUF_SAMPLERS, (None,)),
}
# These change how many tokens or outputs there are. Each is refused unless the call gives this option.
REPLACED = {"max_time": "max_tokens", "num_return_sequences": "n"}
HARMLESS = (
    *("_from_model_config", "_commit_hash", "transformers_version"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id"),
    # Only beam search reads these, and it is refused.
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    # What is returned.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values"),
    # How the same tokens are computed.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "return_legacy_cache"),
    *("use_mtp", "speculation_type", "is_assistant", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight"),
    # Strays of published checkpoints. Baichuan's tokenizer reads the first two.
    *("user_token_id", "assistant_token_id", "chat_format", "attn_implementation", "trust_remote_code"),
)
DECISIVE = (*FOLLOWED, *REFUSED, *REPLACED)
_UNSET_MAX_LENGTH = 20  # transformers 4 wrote its default into the sections of a config.json


def generation_fields(
    stored: Mapping[str, Any] | None, fields: Mapping[str, Any], family: Family
) -> dict[str, Any]:
    """The defaults of generation. `stored` is `generation_config.json`, and `fields` is `config.json`."""
    found = _from_model_config(fields) if stored is None else dict(stored)
    if found.get("eos_token_id") is None:
        found["eos_token_id"] = family.config.get("eos_token_id")
    return found


def _from_model_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    text = fields.get("text_config")
    sources = (text if isinstance(text, Mapping) else {}, fields)
    found = {name: source[name] for source in sources for name in DECISIVE if source.get(name) is not None}
    if found.get("max_length") == _UNSET_MAX_LENGTH:
        del found["max_length"]
    return found


def generation_changes(stored: Mapping[str, Any] | None, given: Any) -> dict[str, Any]:
    """The caller's `generation_config=`, once its names are checked. `stored` is `generation_config.json`.

    A stored field that is unknown is ignored, as in transformers, so the caller may repeat or drop it.
    """
    changes = given.to_diff_dict() if hasattr(given, "to_diff_dict") else given
    if not isinstance(changes, Mapping | None):
        raise ValueError(f"generation_config must be a dict or a GenerationConfig, not {given!r:.80}")
    stored = stored or {}
    for name, value in (changes or {}).items():
        if name in (*DECISIVE, *HARMLESS) or (name in stored and value in (None, stored[name])):
            continue
        similar = difflib.get_close_matches(str(name), DECISIVE, n=1, cutoff=0.75)
        advice = f"{similar[0]} may be meant" if similar else f"zoo follows {', '.join(FOLLOWED)}"
        raise ValueError(
            f"generation_config= sets {name}, which is no field of a generation config; {advice}"
        )
    return dict(changes or {})


def check_generation(stored: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> None:
    """Refuse the defaults that a call with these sampling `options` would not follow."""
    for name, neutral in REFUSED.items():
        if stored.get(name) not in neutral:
            raise ValueError(
                f"the generation config's {name}={stored[name]!r} is not supported; "
                f"to do without it, {_dropping(name)}"
            )
    for name, option in REPLACED.items():
        is_neutral = stored.get(name) is None or (name == "num_return_sequences" and stored[name] == 1)
        if not is_neutral and (options or {}).get(option) is None:
            raise ValueError(
                f"the generation config's {name}={stored[name]!r} is not supported; "
                f"pass {option}= instead, or {_dropping(name)}"
            )


def _dropping(name: str) -> str:
    return (
        f"load with generation_config={{{name!r}: None}} (--generation-config '{json.dumps({name: None})}')"
    )
