"""The loader of combined batches. Its fetcher runs in this process, on an unpickled copy."""

import collections
import pickle
import traceback
from multiprocessing.reduction import ForkingPickler

import torch

from .device import Error
from .enums import DataLoaderMode, SharingStrategy
from .options import Options


class DataLoader(torch.utils.data.DataLoader):
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        batch_sampler=None,
        **kwargs,
    ):
        assert isinstance(options, Options)
        if batch_sampler is not None:
            raise NotImplementedError("The double takes a sampler, not a batch_sampler")
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            raise NotImplementedError("The double needs auto_distributed_partitioning=False")
        options._freeze()
        self.options, self._fetcher = options, None
        combined = batch_size * options.device_iterations * options.replication_factor
        self.combinedBatchSize = chunk = combined * options.Training.gradient_accumulation
        len(dataset)  # PopTorch asks for it even when a sampler is given.
        self._keep_rest = not drop_last
        self._rebatch = mode == DataLoaderMode.AsyncRebatched or (
            mode == DataLoaderMode.Async and self._keep_rest and chunk > 1
        )
        if self._rebatch:
            assert chunk > 1, "The rebatched size must be greater than 1"
            if rebatched_worker_size is not None:
                assert rebatched_worker_size <= chunk, "rebatched_worker_size exceeds the batch"
                chunk = rebatched_worker_size
        super().__init__(
            dataset,
            batch_size=chunk,
            shuffle=bool(shuffle),
            num_workers=num_workers,
            drop_last=drop_last and not self._rebatch,
            persistent_workers=num_workers > 0
            if persistent_workers is None
            else persistent_workers,
            **kwargs,
        )
        if mode != DataLoaderMode.Sync:
            self._fetcher = _Fetcher(self, **(async_options or {}))

    def __len__(self):
        if not self._rebatch:
            return super().__len__()
        whole, rest = divmod(len(self.dataset), self.combinedBatchSize)
        return whole + bool(rest and self._keep_rest)

    def __iter__(self):
        return super().__iter__() if self._fetcher is None else iter(self._fetcher)

    def terminate(self):
        if self._fetcher is not None:
            self._fetcher.stop()


class _Fetcher:
    """Fills a ring of slots as early as it may, so a batch is overwritten once it is given back."""

    def __init__(
        self,
        loader,
        buffer_size=3,
        miss_sleep_time_in_ms=0.1,
        load_indefinitely=True,
        early_preload=False,
        sharing_strategy=SharingStrategy.ForkServer,
    ):
        if loader.generator is not None and sharing_strategy != SharingStrategy.Fork:
            raise TypeError("cannot pickle 'torch._C.Generator' object")
        self._loader = pickle.loads(ForkingPickler.dumps(loader))
        self._size = buffer_size
        self._ring = None
        self._restart()
        self._fetch()
        if self._failed or not self._ready:
            raise Error("The data fetcher failed to start: see above", python=True)

    def _restart(self):
        self._slots = self._fill()
        self._ready = collections.deque()
        self._used = self._failed = False

    def _fetch(self):
        """Fill one more slot. An exception stays in the fetcher, as it does in another process."""
        try:
            self._ready.append(next(self._slots))
        except StopIteration:
            pass
        except Exception:
            traceback.print_exc()
            self._failed = True
            # A fetcher's workers end with it. Left to the collector, that takes five seconds.
            getattr(self._chunks, "_shutdown_workers", lambda: None)()

    def _fill(self):
        loader, slot, filled = self._loader, 0, 0
        self._chunks = iter(loader)
        for chunk in self._chunks:
            tensors = self._columns(chunk)
            if not loader._rebatch:
                for ring, tensor in zip(self._ring, tensors):
                    ring[slot].copy_(tensor)
                yield self._batch(slot)
                slot = (slot + 1) % self._size
                continue
            while len(tensors[0]):
                rows = min(len(tensors[0]), loader.combinedBatchSize - filled)
                for ring, tensor in zip(self._ring, tensors):
                    ring[slot, filled : filled + rows].copy_(tensor[:rows])
                tensors, filled = [tensor[rows:] for tensor in tensors], filled + rows
                if filled == loader.combinedBatchSize:
                    yield self._batch(slot)
                    slot, filled = (slot + 1) % self._size, 0
        if filled and loader._keep_rest:
            yield self._batch(slot, filled)

    def _columns(self, chunk):
        """Return a chunk's tensors. The first chunk fixes their names, shapes and types."""
        first = self._ring is None
        if first:
            self._single = isinstance(chunk, torch.Tensor)
            self._keys = list(chunk) if isinstance(chunk, dict) else None
        if self._keys:
            assert len(chunk) == len(self._keys)
            chunk = [chunk[key] for key in self._keys]
        tensors = [chunk] if self._single else list(chunk)
        assert all(isinstance(tensor, torch.Tensor) for tensor in tensors), "Not flat tensors"
        if first:
            shapes = [tensor.shape for tensor in tensors]
            if self._loader._rebatch:
                rows = self._loader.combinedBatchSize
                assert all(0 < shape[0] <= rows for shape in shapes), "Too many rows"
                shapes = [(rows, *shape[1:]) for shape in shapes]
            self._ring = [t.new_zeros((self._size, *shape)) for t, shape in zip(tensors, shapes)]
        return tensors

    def _batch(self, slot, rows=None):
        tensors = [ring[slot, :rows] if rows else ring[slot] for ring in self._ring]
        if self._keys:
            return dict(zip(self._keys, tensors))
        return tensors[0] if self._single else tensors

    def __iter__(self):
        # This is its own iterator: a `for` or an `islice` after a `next` starts the data again.
        assert self._loader is not None, "The loader has been terminated"
        if self._used:
            self._restart()
        return self

    def __next__(self):
        assert self._loader is not None, "The loader has been terminated"
        for _ in range(self._size - len(self._ready)):
            self._fetch()
        if not self._ready:
            assert not self._failed, "An error occurred in the data fetcher"
            raise StopIteration
        self._used = True
        return self._ready.popleft()

    def stop(self):
        self._slots.close()
        self._loader = None
