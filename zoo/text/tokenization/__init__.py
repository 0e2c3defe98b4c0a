"""A checkpoint's tokenizer, and its variants for bare vocabularies, images and particular families."""
