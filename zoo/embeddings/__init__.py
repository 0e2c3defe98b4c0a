"""From texts to vectors: sentence-transformers folders, pooling, and files of texts and of vectors."""
