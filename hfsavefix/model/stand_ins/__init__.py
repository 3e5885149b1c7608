"""The copies on which upstream's writers run, so that a save changes neither the Trainer nor the model."""
