"""Frozen features: their store, and the heads that are solved on them."""
