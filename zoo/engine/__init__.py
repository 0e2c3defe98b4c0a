"""Packed batches, the paged cache, and the loop that generates."""
