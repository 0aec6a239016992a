"""Decoding each image file format."""
