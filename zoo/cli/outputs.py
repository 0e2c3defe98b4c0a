"""What a command must not write over."""

from loaders.outputs import check_output

__all__ = ["check_output"]
