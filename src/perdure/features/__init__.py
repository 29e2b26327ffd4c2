"""A backbone's features: cached where they cannot change, and summed for the heads that are fitted to them."""
