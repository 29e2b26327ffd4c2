"""Growing a model when its validation loss stops improving."""
