"""The option `prior`: the stored curvature of a fit, and updates of a model on new rows."""
