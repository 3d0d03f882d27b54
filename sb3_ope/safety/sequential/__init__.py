"""The statistics of a trial that runs a policy until the first verdict."""
