"""A config's and a generation config's fields: each is followed, changes nothing, or is refused."""

from zoo.checkpoint.config.generation import check_generation, generation_changes, generation_fields
from zoo.checkpoint.config.model_code import own_code
from zoo.checkpoint.config.optional_fields import FOLLOWS_FIELD, as_trained
from zoo.checkpoint.config.overrides import with_changes
from zoo.checkpoint.config.unread_fields import review

__all__ = [
    "FOLLOWS_FIELD",
    "as_trained",
    "check_generation",
    "generation_changes",
    "generation_fields",
    "own_code",
    "review",
    "with_changes",
]
