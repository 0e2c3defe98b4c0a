"""The caller's side of a loaded model: each part checks one kind of call, and hands it to the ranks."""
