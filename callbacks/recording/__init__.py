"""Buffer recorded steps, convert them to shards, and write those to disk."""
