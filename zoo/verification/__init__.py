"""`zoo verify`: a checkpoint in zoo, compared with the same one in transformers."""
