"""What a sentence-transformers folder says about its prompts, pooling and further steps."""
