"""Inference for table models: marginal effects, and the covariance in the model file."""
