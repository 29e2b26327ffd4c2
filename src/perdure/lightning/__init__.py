"""The Lightning side of training: the modules, the Trainer, the base of the callbacks, and the guard."""
