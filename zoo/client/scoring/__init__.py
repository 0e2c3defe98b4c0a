"""Whole prompts through the model: logits, log-probs, scores, embeddings and KV scales."""
