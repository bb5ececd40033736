"""Infer the kind of each column of a table, and encode the columns as the matrix X."""
