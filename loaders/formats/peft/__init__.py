"""PEFT's LoRA adapters, which are either merged into their base model or kept apart from it."""

from loaders.formats.peft.adapter import CONFIG, PREFIX, WEIGHT_FILES, WEIGHTS, Adapter, detect, own_files

__all__ = ["CONFIG", "PREFIX", "WEIGHTS", "WEIGHT_FILES", "Adapter", "detect", "own_files"]
