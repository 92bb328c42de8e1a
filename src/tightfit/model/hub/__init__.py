"""Models from a hub. Import these modules only where used: they cost memory."""
