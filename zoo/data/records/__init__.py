"""Parsing training records, in the formats of TRL, LLaMA-Factory and OpenAI. Nothing here needs a model."""
