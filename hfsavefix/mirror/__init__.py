"""`mirror`: a copy of what one experiment wrote in `output_dir`. It knows files, and nothing of tensors.

`starting` fetches before training, `run` uploads checkpoints during it, and `saves` uploads everything else.
"""
