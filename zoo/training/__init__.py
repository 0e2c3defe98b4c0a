"""Training: packed steps at any layout, and optimizers over the ranks' shards."""
