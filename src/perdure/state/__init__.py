"""What a run has learned so far, as a checkpoint and as an adapter's folder."""
