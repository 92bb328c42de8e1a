"""`run`: a client of the gateway for the terminal, its pipes and its files."""
