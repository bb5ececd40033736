"""Metrics, curves, thresholds and standard errors, computed from sums over the workers."""
