"""How the ranks of one save agree, and how tensors travel between them."""
