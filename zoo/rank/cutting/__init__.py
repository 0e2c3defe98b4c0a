"""The ranks' part in choosing a cut, before any of them has weights.

choice.py has the call, in which the ranks report their hardware and rank 0 decides. For `layers="measured"`,
timing.py times a few parts of the model, which specimens.py builds and random_weights.py fills.
"""
