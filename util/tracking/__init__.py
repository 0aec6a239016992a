"""What a run tells people: the log, the progress bar and the metric sinks."""
