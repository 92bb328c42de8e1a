"""Models from Hugging Face. Import these modules only where used: they cost memory."""
