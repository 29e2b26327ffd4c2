"""`report.html`: a run or a comparison as one page that needs no network. `perdure watch` serves the same pages."""
