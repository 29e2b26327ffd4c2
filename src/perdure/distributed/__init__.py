"""The devices and processes of one run."""
