"""Measuring a model: the runner, scores, probes and reconstructions."""
