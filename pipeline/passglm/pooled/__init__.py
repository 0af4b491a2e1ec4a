"""Models with several large terms of group effects: a sparse Gaussian likelihood, sampled in blocks."""
