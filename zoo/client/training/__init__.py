"""The training calls: samples, forward and backward passes, and the optimizer."""
