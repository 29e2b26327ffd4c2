"""What any part may need from its process: errors, warnings, signals, signs of life and seeds."""
