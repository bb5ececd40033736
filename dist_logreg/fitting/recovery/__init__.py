"""Resuming a fit after a fault, from snapshots in memory or from a checkpoint file."""
