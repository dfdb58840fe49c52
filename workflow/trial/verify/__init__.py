"""Whether a candidate is right, and whether the cases were able to show it."""
