"""What a run tells the outside as it goes: its record, its events and its progress."""
