"""Many runs: which to make, where they run, and how they survive. The supervising process imports no torch."""
