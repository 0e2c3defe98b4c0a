"""Tokens that see later ones, as in an image or in PaliGemma's prefix, cannot be asked to predict them."""

from torch import Tensor

from zoo.blocks.vision.inputs import ImagePrompt
from zoo.core.prompt import Prompt
from zoo.training.samples import MASKED


def prefix_types(prompt: ImagePrompt, targets: Tensor) -> list[int]:
    """The `token_type_ids` under which the prefix is the images and all that comes before the first label."""
    predicting = (targets != MASKED).nonzero().flatten().tolist()
    prefix = predicting[0] + 1 if predicting else len(targets)
    prefix = max(prefix, *(image.places[-1] + 1 for image in prompt.images))
    return [0] * prefix + [1] * (len(targets) - prefix)


def require_unseen_targets(prompt: Prompt, targets: Tensor, name: str) -> None:
    reach = prompt.reach or []
    for place, target in enumerate(targets[: len(reach)].tolist()):
        if target != MASKED and reach[place] > place:
            raise ValueError(
                f"{name} has a label for token {place + 1}, which the token before it can see, as within an "
                f"image or a prefix; mask such labels with {MASKED}"
            )


def require_prediction(prompt: Prompt, name: str) -> None:
    """For log-probs. Those of an answer mean something even though those of its prefix do not."""
    if prompt.reach and len(prompt.ids) > 1 and prompt.reach[0] == len(prompt.ids) - 1:
        raise ValueError(
            f"all of {name} is a prefix, in which each token sees the next and so predicts nothing; give "
            "token_type_ids that are 1 for the answer, as the processor's suffix= does"
        )
