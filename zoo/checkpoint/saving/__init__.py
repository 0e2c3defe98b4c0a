"""The files that a save writes beside the weights."""
