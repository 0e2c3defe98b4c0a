"""The files of texts and records that commands read, and of vectors that they write."""
