"""What an evaluation returns: estimates, their diagnostics, and their text and notebook formats."""
