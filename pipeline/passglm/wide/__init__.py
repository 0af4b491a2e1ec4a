"""Models of more than 5,000 coefficients."""
