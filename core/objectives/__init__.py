"""What is learnt: one file for each objective."""
