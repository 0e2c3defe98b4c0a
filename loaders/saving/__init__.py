"""Writing a checkpoint, and deciding which files a save may replace."""
