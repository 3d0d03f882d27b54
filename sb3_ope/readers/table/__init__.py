"""Tables with one row for each step."""
