"""For each kind of call: from its arguments to requests, and from values to its results."""
