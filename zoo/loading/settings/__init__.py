"""A config's and a generation config's fields: each is followed, changes nothing, or is refused."""

from zoo.loading.settings.changes import with_changes
from zoo.loading.settings.code import own_code
from zoo.loading.settings.differences import FOLLOWS_FIELD, as_trained
from zoo.loading.settings.generation import check_generation, generation_changes, generation_fields
from zoo.loading.settings.reviewing import review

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
