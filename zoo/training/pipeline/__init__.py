"""Runs the micro-batches of a training step through several stages.

order.py takes from torch the order of each stage's forward and backward passes. run.py carries it out, and
inbox.py takes in what the other stages send, over NCCL at the times of timetable.py. torch's own runtime is
not used, since it fixes one shape for all micro-batches, keeps a buffer for each, and runs a custom backward
function twice to split it.
"""
