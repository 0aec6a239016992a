"""Whole jobs: a training job, a comparison, the self-check, scoring only and compiling only."""
