"""The memory that holds streams' state: pools, pages, the memory plan and the prefix cache."""
