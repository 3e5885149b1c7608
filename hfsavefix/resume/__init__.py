"""Loading a checkpoint into a live model and optimizer, where upstream would skip a part of it."""
