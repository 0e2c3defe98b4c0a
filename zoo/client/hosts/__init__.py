"""A load on launched ranks, where each rank's program opens the checkpoint on its own host."""
