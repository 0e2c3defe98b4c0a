"""`zoo train`: a fine-tuning run, its objectives and its folder."""
