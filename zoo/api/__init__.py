"""The caller's side of a model: checks requests, hands them to the ranks, and shapes the results."""
