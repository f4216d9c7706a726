"""Streams, their windows, and the rounds that advance them together."""
