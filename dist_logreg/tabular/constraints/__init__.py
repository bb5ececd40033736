"""`bounds`, `monotone` and `penalty_factor`: from names of columns and terms to coefficients."""
