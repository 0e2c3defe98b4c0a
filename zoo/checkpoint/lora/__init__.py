"""A LoRA adapter and its base model: making one, checking one, and what it changes."""
