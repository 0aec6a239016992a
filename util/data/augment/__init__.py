"""Random training views of an image."""
