"""From the name that a caller gives to a checked config and tensors, and back to saved files.

Start at `checkpoint.Checkpoint`. It finds the folders with `address`, the format and the family with
`detection`, and settles the config with `config/`. It then makes a blueprint, and the `tensors` to fill it.
"""
