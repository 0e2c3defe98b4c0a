"""What runs on the ranks: a model's `Runtime`, and every function that a caller may run on it.

The caller sends such a function to all ranks, which call it with their runtime as the first argument.
"""
