"""`fit`: the best model that the time allows. `policy.py` is the place to start reading."""
