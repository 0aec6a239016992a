"""This process among others: launchers, ranks, signals and exit codes."""
