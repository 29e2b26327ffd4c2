"""Sets that a language model is scored on before training and after each task, and never trained on."""
