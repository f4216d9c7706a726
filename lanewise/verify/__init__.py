"""Checks the promise on a loaded model: every row of logits, bit for bit, however its round was made up."""
