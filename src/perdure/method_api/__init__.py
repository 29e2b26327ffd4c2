"""What a method extends and may use. `perdure.extending` has the public names."""
