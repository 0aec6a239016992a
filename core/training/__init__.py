"""One run: its assembly, its loop, its state, and saving and resuming it."""
