"""Our Vision Transformer, as a classifier and as a masked autoencoder."""
