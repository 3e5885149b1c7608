"""`resume-anywhere`: resumes a checkpoint that the run's own backend cannot load."""
