"""The weights that only images reach.

torch's optimizers pass over a weight that got no gradient, so training on text leaves a tower as it is in
transformers. Replicas must give every weight a gradient, if only zeros, so here the samples decide instead.
"""

import re
from collections.abc import Iterable

from zoo.blocks.vision.inputs import ImagePrompt
from zoo.core.config import Config
from zoo.definition.family import Family
from zoo.training.samples import Group


def keys_for_images(family: Family, keys: Iterable[str]) -> set[str]:
    """Those among `keys` that `vision=False` would leave out."""
    if not family.sees_images:
        return set()
    text_only = type(family)(Config(family.config.fields | {"language_model_only": True}))
    patterns = text_only.unused("generate")
    return {key for key in keys if any(re.search(pattern, key) for pattern in patterns)}


def have_images(groups: Iterable[Group]) -> bool:
    prompts = (sample.prompt for group in groups for sample in group.samples)
    return any(isinstance(prompt, ImagePrompt) and prompt.images for prompt in prompts)
