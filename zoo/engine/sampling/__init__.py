"""Choosing each sequence's next token: its settings, biases, penalties and grammar, and the sample itself."""
