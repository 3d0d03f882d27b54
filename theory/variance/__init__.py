"""Exact variances of the unbiased estimators, and the Cramer-Rao bounds."""
