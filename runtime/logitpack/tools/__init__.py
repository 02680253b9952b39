"""What a model would need and cost on Inferentia2, from its config alone."""
