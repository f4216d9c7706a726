"""Launch lines that were written for Lucebox, TensorFold or ds4."""
