"""Tables and plots of results. Nothing here computes a statistic."""
