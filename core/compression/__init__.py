"""Lossy compression of long prompts. The loop's `Scorer` rates each token, and the host's `Compressor` cuts."""
