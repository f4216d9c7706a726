"""What a family declares that it remembers: kinds of state, cache types, and a round's limits."""
