"""What a save writes: the config, the files beside it, and the form of each weight.

`zoo/client/saver.py` puts these together, `zoo/rank/saving.py` lists each rank's parts, and
`loaders/saving/` writes the folder so that an interrupted save leaves the earlier one whole.
"""
