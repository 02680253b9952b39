"""A model as graphs with static shapes, and the back end that runs them on any `Device`."""
