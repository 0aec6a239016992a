"""Our own memory-mapped format for a data set."""
