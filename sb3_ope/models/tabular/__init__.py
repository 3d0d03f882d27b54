"""The count-based MDP, for discrete observations and actions."""
