"""The progress bar."""

import threading

from tqdm import tqdm


class Bar(tqdm):
    """tqdm's own lock would fix the process's start method, and its monitor thread would stay."""

    _lock = threading.RLock()
    monitor_interval = 0
