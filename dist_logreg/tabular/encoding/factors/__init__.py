"""The fitted encodings of the factors that a `ProductFeature` multiplies."""
