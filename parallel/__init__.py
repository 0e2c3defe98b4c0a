"""How a model is split over ranks. This package knows no architecture and no file format."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parallel.stage import PPMissingLayer

__all__ = ["PPMissingLayer"]


def __getattr__(name: str) -> Any:
    # The import is lazy, so that workers can be started before torch is imported.
    if name in __all__:
        from parallel import stage

        return getattr(stage, name)
    raise AttributeError(f"module 'parallel' has no attribute {name!r}")
