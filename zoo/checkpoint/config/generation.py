"""The fields of a generation config. The groups below cover all that transformers' GenerationConfig has."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from loaders.formats.gguf.generation import REFUSED_FIELDS as GGUF_SAMPLERS
from zoo.checkpoint.config.paths import ConfigDict
from zoo.definition.family import Family

FOLLOWED = (
    *("max_new_tokens", "max_length", "min_new_tokens", "stop_strings", "eos_token_id", "do_sample"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
)
_NEUTRAL: tuple[Any, ...] = (None, 0, [], {})
# These would change the tokens in ways that are not built. Each has the values at which it changes nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["num_beams", "typical_p", "encoder_repetition_penalty"], (*_NEUTRAL, 1)),
    **dict.fromkeys(["min_length", "exponential_decay_length_penalty"], _NEUTRAL),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], _NEUTRAL),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "dola_layers"], _NEUTRAL),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"], _NEUTRAL),
    **dict.fromkeys(["constraints", "force_words_ids", "token_healing"], _NEUTRAL),
    "force_bos_token_to_be_generated": _NEUTRAL,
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
    # Stray fields of published checkpoints. Baichuan's tokenizer reads the first two.
    *("user_token_id", "assistant_token_id", "chat_format", "attn_implementation", "trust_remote_code"),
)
AFFECT_OUTPUT = (*FOLLOWED, *REFUSED, *REPLACED)
_UNSET_MAX_LENGTH = 20  # transformers 4 wrote its default into the sections of a config.json


def generation_defaults(
    stored: ConfigDict | None, model_config: ConfigDict, family: Family
) -> dict[str, Any]:
    """The defaults of generation: those `stored` in generation_config.json, or else those of config.json."""
    defaults = _from_model_config(model_config) if stored is None else dict(stored)
    if defaults.get("eos_token_id") is None:
        defaults["eos_token_id"] = family.config.get("eos_token_id")
    return defaults


def _from_model_config(model_config: ConfigDict) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for section in (model_config.get("text_config"), model_config):  # the outer one prevails
        if isinstance(section, Mapping):
            defaults |= {name: section[name] for name in AFFECT_OUTPUT if section.get(name) is not None}
    if defaults.get("max_length") == _UNSET_MAX_LENGTH:
        del defaults["max_length"]
    return defaults


def checked_generation_changes(generation_config: Any, stored: ConfigDict | None) -> dict[str, Any]:
    """The caller's `generation_config=` as a dict with known names. `stored` is generation_config.json."""
    has_diff = hasattr(generation_config, "to_diff_dict")
    changes = generation_config.to_diff_dict() if has_diff else generation_config
    if not isinstance(changes, Mapping):
        raise ValueError(
            f"generation_config must be a dict or a GenerationConfig, not {generation_config!r:.80}"
        )
    stored = stored or {}
    for name, value in changes.items():
        # An unknown field that is stored is ignored, as in transformers, so the caller may repeat or drop it.
        repeats_or_drops_stored = name in stored and value in (None, stored[name])
        if name not in (*AFFECT_OUTPUT, *HARMLESS) and not repeats_or_drops_stored:
            raise _unknown_field(name)
    return dict(changes)


def _unknown_field(name: str) -> ValueError:
    similar = difflib.get_close_matches(str(name), AFFECT_OUTPUT, n=1, cutoff=0.75)
    advice = f"{similar[0]} may be meant" if similar else f"zoo follows {', '.join(FOLLOWED)}"
    return ValueError(f"generation_config= sets {name}, which is no field of a generation config; {advice}")


def check_generation(stored: ConfigDict, options: ConfigDict | None = None) -> None:
    """Refuse the `stored` defaults that a call with these sampling `options` would not follow."""
    for name, neutral_values in REFUSED.items():
        if stored.get(name) not in neutral_values:
            raise ValueError(
                f"the generation config's {name}={stored[name]!r} is not supported; "
                f"to do without it, {_how_to_drop(name)}"
            )
    options = options or {}
    for name, option in REPLACED.items():
        is_neutral = stored.get(name) is None or (name == "num_return_sequences" and stored[name] == 1)
        if not is_neutral and options.get(option) is None:
            raise ValueError(
                f"the generation config's {name}={stored[name]!r} is not supported; "
                f"pass {option}= instead, or {_how_to_drop(name)}"
            )


def _how_to_drop(name: str) -> str:
    changes = {name: None}
    return f"load with generation_config={changes} (--generation-config '{json.dumps(changes)}')"
