"""Tasks in sequence: the heads that serve each, and the rows of each step."""
