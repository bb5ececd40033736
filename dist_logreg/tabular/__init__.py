"""From raw tables to a model that keeps its encoding, and from there to predictions."""
