"""A resume: the plan that the ranks agree on, and the loads of weights and optimizer that carry it out."""
