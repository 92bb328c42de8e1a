"""Facts about a model: where its files are and what their headers say."""
