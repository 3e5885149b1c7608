"""Marking, committing and choosing checkpoints."""
