"""Using weights: the model, its predictions, and where it runs."""
