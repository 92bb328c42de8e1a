"""The native expert cache and its Python handles."""
