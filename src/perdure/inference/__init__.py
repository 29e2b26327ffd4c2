"""Loading a trained model, and evaluating, using and exporting it."""
