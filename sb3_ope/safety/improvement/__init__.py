"""Safe policy improvement: search for a policy that passes, and store it."""
