"""Per-example Fisher statistics and the penalties built on them, in plain PyTorch."""
