"""Sets that a language model is scored on, and never trained on."""
