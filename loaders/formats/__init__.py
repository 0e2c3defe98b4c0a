"""Checkpoint formats.

A format of whole models is a module with the functions `detect`, `read_config` and `open_weights`. If a save
can replace such a model, it also has `own_files`, which lists the model's files.
"""
