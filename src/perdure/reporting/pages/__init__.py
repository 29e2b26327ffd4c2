"""The HTML reports, stored and live."""
