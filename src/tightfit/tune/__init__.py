"""Search for the fastest settings by trials, and remember them."""
