"""A save: its request, the engine that runs it, and the plan of its files."""
