"""`check` and `recover`: for folders that were saved without hfsavefix."""
