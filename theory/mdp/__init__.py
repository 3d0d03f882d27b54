"""Tabular MDPs: their construction, policy tables, exact values and sampling."""
