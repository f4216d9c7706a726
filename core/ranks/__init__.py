"""The processes that share one model under tensor parallelism. Rank 0 leads, and the others follow its orders."""
