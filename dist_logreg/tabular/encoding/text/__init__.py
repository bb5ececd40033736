"""Free text: its tokens and n-grams, their counts, and the detection of columns that hold it."""
