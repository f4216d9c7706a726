"""What `Engine` makes of its callers' arguments, and of the loop's updates."""
