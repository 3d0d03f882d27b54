"""The ``VecNormalize`` statistics that belong to a policy."""
