"""Constrained decoding: JSON schemas, patterns and grammars, enforced by llguidance."""
