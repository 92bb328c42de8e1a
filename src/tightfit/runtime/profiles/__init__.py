"""What `tune` found: how it is stored, matched to a machine, and applied to a goal."""
