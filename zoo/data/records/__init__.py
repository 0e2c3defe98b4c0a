"""Training records, in the formats of TRL, LLaMA-Factory and OpenAI."""
