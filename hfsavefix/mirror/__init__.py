"""`mirror`: a copy of `output_dir`'s checkpoints and saves in a store. It knows files, and nothing of tensors."""
