"""Optimality certificates and separation checks, shared by all solvers."""
