"""From decoded pixels to a model's input: bands, scale, size and statistics."""
