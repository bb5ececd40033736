"""Formulas: their syntax, and the features that their terms give on a distributed table."""
