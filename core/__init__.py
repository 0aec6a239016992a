"""Models, backends, the training loop and the commands."""
