"""Read raw observations, rewards, endings, masks and seeds through an env's wrappers."""
