"""Lanewise: fast LLM serving with exactly the reply that plain decoding gives."""
