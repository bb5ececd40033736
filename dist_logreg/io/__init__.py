"""Read files and DataFrames as Arrow batches.

`files.find_files` resolves paths to files, `formats.inspect_file` detects the format of each and
divides it into input splits, and `batches.read_splits` reads those in any process.
"""
