"""Weights in and out of a loaded model, under the names of its checkpoint."""
