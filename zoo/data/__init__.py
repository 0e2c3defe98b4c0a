"""From users' files to micro-batches.

A file holds records (`files`), which are parsed (`records`) and then tokenised and labelled (`labels`). The
samples that result, or any that a caller makes, are checked (`samples`) and packed (`packing`).
"""
