"""Saving and reloading for a live Trainer. Nothing here patches anything."""
