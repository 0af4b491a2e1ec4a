"""Integrates a term of group effects out of the posterior, one level at a time."""
