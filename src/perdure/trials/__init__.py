"""Short fits that are undone afterwards, to choose a strength or to judge a growth."""
