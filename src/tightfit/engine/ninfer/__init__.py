"""The user's own `ninfer-serve`, of the RTX 5080 fork."""
