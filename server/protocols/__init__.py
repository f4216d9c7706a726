"""The wire protocols. Each translates a body to a `Job`, and `Event`s to an answer; `table.py` gives their paths."""
