"""`features="auto"`: the search for the terms of a formula and for their penalties."""
