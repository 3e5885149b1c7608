"""Scenarios that train a tiny model on real processes, and the harness that lets them run on a CPU."""
