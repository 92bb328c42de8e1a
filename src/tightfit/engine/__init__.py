"""Start an engine with given Settings, and name the cause when it fails."""
