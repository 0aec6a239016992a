"""The time that a Pod would take. A test that wants it to pass adds it to `time.monotonic`."""

COMPILE_SECONDS, LOAD_SECONDS = 180, 5
passed = 0
