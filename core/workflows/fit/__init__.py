"""`fit`: a policy over the ordinary commands. `policy.py` is the place to start reading."""
