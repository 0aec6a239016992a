"""The plan of a run, its stages, costs and memory. Nothing here imports torch."""
