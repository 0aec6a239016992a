"""The checks that `doctor` makes of a machine."""
