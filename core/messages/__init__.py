"""What crosses to and from the round loop: requests, updates and statistics."""
