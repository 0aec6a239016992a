"""What differs between pre-training and classifying."""
