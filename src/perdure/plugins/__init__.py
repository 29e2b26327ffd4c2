"""What methods are built on: their base class, their combination, and the Fisher and its penalty."""
