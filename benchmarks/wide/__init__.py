"""The wide suite: the default estimator on envs of many kinds, most of them written by others."""
