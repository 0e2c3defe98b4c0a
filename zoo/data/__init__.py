"""From users' files and records to training samples and micro-batches."""
