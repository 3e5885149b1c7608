"""A model's tensors and their chunks, its wrappers, and its twin."""
