"""An OpenAI-compatible server over `submit`. It is imported only by those who serve."""
