"""Which jobs a sweep runs: a grid, successive halving or TPE."""
