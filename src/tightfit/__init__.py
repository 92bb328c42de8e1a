"""Run large language models with long contexts on small machines."""
