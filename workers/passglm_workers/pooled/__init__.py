"""The sums of a model with several large terms of group effects, whose curvature is sparse."""
