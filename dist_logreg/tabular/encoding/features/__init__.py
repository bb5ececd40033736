"""The kinds of feature: one subclass of `Feature` for each, listed in `registry`."""
