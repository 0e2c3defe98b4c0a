"""A config's and a generation config's fields. Each one is followed, changes nothing, or is refused.

A load takes a config through these steps:

1. `quantization_section` moves the stored `quantization_config` to its usual place.
2. `overrides` applies the caller's `config=`, with `rotary` for the two spellings of that section.
3. `optional_fields` takes out the fields that the model's reference ignores.
4. The model is built, and `reads` records which fields its family has read.
5. `review` refuses what went unread and should not have: `idle_overrides` in the caller's `config=`, and
   `unread_fields` in the stored config.

Step 5 draws on the lists in `harmless` and `transformers_facts`, and on the folder's own `model_code`.
"""

from zoo.checkpoint.config.generation import check_generation

__all__ = ["check_generation"]
