"""From the name that a caller gives to a checked config and tensors, and back to saved files."""
