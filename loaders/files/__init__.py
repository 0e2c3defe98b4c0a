"""A checkpoint's files: in a folder, on the Hub, or in the middle of an atomic save."""
