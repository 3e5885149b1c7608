"""The ways of cutting a model."""
