"""The step: a backend runs a program on a device, and parallelism is applied here."""
