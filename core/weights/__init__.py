"""Model files and the formats of their tensors."""
