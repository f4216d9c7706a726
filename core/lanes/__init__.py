"""The round: streams, windows, admission, scheduling, calibration and running."""
