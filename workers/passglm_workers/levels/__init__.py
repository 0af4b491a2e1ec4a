"""The sums that let a term with many levels be integrated out, one level at a time."""
