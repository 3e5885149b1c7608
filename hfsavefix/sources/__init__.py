"""Where tensors come from: a live model under some backend, or a checkpoint on disk."""
