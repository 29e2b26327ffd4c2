"""Taking a base model's weights to their devices: cast, quantised or sharded."""
