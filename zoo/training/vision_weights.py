"""Finds the weights that only images reach, so that a step on text alone can leave them unchanged.

In transformers, training on text leaves a vision tower as it is, because torch's optimizers skip a weight
that got no gradient. zoo's replicas must give every weight a gradient, if only of zeros. So zoo looks at the
samples instead, and skips these weights when no sample had an image.
"""

import re
from collections.abc import Iterable

from zoo.blocks.vision.inputs import ImagePrompt
from zoo.core.config import Config
from zoo.definition.family import Family
from zoo.training.samples import Group, samples_of


def vision_keys(family: Family, keys: Iterable[str]) -> set[str]:
    """Those of the checkpoint's `keys` that `vision=False` would leave out."""
    if not family.sees_images:
        return set()
    text_config = Config(family.config.fields | {"language_model_only": True})
    text_family = type(family)(text_config)
    unused_patterns = text_family.unused("generate")

    def is_unused(key: str) -> bool:
        return any(re.search(pattern, key) for pattern in unused_patterns)

    return set(filter(is_unused, keys))


def has_images(groups: Iterable[Group]) -> bool:
    prompts = [sample.prompt for sample in samples_of(groups)]
    return any(isinstance(prompt, ImagePrompt) and prompt.images for prompt in prompts)
