"""For each method of `Model`: from its arguments to requests, and from outputs to its results."""
