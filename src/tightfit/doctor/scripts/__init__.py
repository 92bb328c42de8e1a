"""Find the engine's command lines in a script. Nothing in it is ever run."""
