"""Masked-autoencoder training for IPUs, GPUs and CPUs. The Python API is `ipumae.api`."""
