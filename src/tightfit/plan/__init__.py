"""Pure functions from a model, a machine and a goal to a plan. No I/O."""
