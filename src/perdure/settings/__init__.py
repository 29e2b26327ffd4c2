"""Working with stored or composed settings as plain data, without Hydra or torch."""
