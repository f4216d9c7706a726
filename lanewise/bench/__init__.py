"""Measures a model through the same rounds that serve it."""
