"""One call of `train()`: where it starts, its position in the data, and how a signal ends it."""
