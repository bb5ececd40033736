"""Readers of line-oriented text: delimited files (CSV, TSV) and LIBSVM files."""
