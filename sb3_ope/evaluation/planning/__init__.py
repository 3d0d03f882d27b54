"""Plans a new dataset: the behavior policies, the exploration and the number of episodes."""
