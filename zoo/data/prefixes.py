"""Checks for prompts in which some tokens see later ones, as within an image or in PaliGemma's prefix.

A token that sees the next one cannot be asked to predict it. `Prompt.reach` tells how far each token sees.
"""

from torch import Tensor

from zoo.blocks.vision.inputs import ImagePrompt
from zoo.core.prompt import Prompt
from zoo.training.samples import MASKED


def prefix_token_types(prompt: ImagePrompt, targets: Tensor) -> list[int]:
    """The `token_type_ids` under which the prefix is the images and all that comes before the first label."""
    predicting_positions = (targets != MASKED).nonzero().flatten().tolist()
    prefix_length = predicting_positions[0] + 1 if predicting_positions else len(targets)
    for image in prompt.images:
        prefix_length = max(prefix_length, image.places[-1] + 1)
    return [0] * prefix_length + [1] * (len(targets) - prefix_length)


def require_unseen_targets(prompt: Prompt, targets: Tensor, name: str) -> None:
    """Raise if a token has a target that it can see."""
    reach = prompt.reach or []
    for position, target in enumerate(targets[: len(reach)].tolist()):
        if target != MASKED and reach[position] > position:
            raise ValueError(
                f"{name} has a label for token {position + 1}, which the token before it can see, as within "
                f"an image or a prefix; mask such labels with {MASKED}"
            )


def require_prediction(prompt: Prompt, name: str) -> None:
    """Raise if none of a prompt's log-probs means anything. An answer's do, though its prefix's do not."""
    last_position = len(prompt.ids) - 1
    if prompt.reach and last_position > 0 and prompt.reach[0] == last_position:
        raise ValueError(
            f"all of {name} is a prefix, in which each token sees the next and so predicts nothing; give "
            "token_type_ids that are 1 for the answer, as the processor's suffix= does"
        )
