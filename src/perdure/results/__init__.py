"""What a run leaves behind, and ways to read it. Nothing here imports torch."""
