"""One module for each command, with a `main(argv)`. None imports torch before it has parsed."""
