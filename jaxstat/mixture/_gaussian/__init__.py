"""The Gaussian component family. `family.GaussianFamily` is the entry point of the algorithms."""
