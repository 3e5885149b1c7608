"""`resume-anywhere`: loads a checkpoint by name, where the run's own backend cannot. Imported only then."""
