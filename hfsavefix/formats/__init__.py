"""Files on disk, read without loading them and without torch."""
