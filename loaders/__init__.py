"""How checkpoints become sharded weights, and back. Knows no architecture."""
