"""The CPU and CUDA backend."""
