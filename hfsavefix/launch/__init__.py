"""`hfsavefix run`, which starts an unedited program with the fixes. Never loaded in training."""
