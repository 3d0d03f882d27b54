"""Whether a policy is safe to deploy, and how to find one that is."""
