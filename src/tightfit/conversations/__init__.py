"""Conversations on disk: their tokens, and the engine's state for them."""
