"""Settings, data, files and tracking. Nothing here imports `core`."""
