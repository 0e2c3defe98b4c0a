"""Named tensors that are read a slice at a time, and the loader that fills a rank's weights."""
