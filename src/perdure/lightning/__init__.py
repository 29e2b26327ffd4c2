"""The Lightning side of training: the module, the Trainer and the base of the callbacks."""
