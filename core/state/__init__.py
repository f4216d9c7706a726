"""What streams remember between rounds, and the memory that it takes."""
