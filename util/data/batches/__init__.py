"""From a data set to training and evaluation batches."""
