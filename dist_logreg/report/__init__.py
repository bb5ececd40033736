"""Coefficient tables, and the report: one HTML page with no scripts or network requests."""
