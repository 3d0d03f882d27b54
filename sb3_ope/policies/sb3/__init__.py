"""SB3 models and checkpoints as policies."""
