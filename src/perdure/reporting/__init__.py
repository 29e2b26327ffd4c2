"""Tables and HTML reports. No torch."""
