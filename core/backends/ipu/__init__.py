"""The IPU backend: the only code that imports `poptorch` or `popdist`."""
