"""One `TableReader` for each file format. `formats.inspect_file` selects among them."""
