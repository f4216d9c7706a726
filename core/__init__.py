"""What every family shares. Nothing here names a family."""
