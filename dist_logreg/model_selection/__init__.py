"""Cross-validation and resampling: folds, the grid of C, and the regularization path."""
