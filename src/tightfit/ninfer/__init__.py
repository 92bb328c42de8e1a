"""All that is particular to NInfer: its files, its planner, its driver and its diagnosis."""
