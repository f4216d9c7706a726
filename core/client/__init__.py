"""Talks to a round loop that runs in a thread or in a process."""
