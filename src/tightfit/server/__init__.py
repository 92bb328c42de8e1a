"""The gateway: the clients' only way to the engine."""
