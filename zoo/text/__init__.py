"""Between the caller's text and token ids."""
