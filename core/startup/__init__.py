"""From options to a round loop that is ready to serve."""
