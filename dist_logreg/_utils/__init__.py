"""The thread pool, numba settings, logging, sampling and atomic file writes."""
