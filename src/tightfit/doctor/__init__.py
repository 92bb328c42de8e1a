"""From launch scripts, logs and this machine to findings."""
