"""Speculative decoding: a drafter guesses the next tokens, so that one step can confirm several.

The model that is drafted for is the *target*. It samples every token as it would without drafts, so drafts
change how many steps the tokens take, and nothing else.
"""
