"""Settings, recipes, flags and batch arithmetic. Nothing here imports torch."""
