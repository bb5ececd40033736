"""One fit from data to result: layout, scatter, solve, recovery and inference."""
