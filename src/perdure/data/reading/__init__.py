"""From files and hub data sets to rows. What is wrong or ambiguous is refused with its file and line."""
