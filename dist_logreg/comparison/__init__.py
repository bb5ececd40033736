"""Benchmark the row, column and grid layouts on the same data and the same workers."""
