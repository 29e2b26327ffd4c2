"""Tasks: where their rows come from, how they are batched, and what is learned from them."""
