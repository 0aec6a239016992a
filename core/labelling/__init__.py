"""Getting labels: the choice of images, the label table, the page of `label`, and `review`."""
