"""Facts about the hardware."""
