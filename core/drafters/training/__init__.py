"""Trains a DFlash for a target, in ordinary torch. Nothing here can reach a reply's bits."""
