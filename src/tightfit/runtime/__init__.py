"""The one place that turns a model and a goal into a live engine."""
