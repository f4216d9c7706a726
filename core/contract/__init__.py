"""The kernel contract: six gates that every kernel must pass, and planted faults that show each gate can fail."""
