"""Synchronizes the CUDA stream that makes batches with the trainer's."""

from typing import Any

import torch

from raypack.transform.batch import Batch


class CudaStreamSync:
    """Makes the trainer's CUDA stream wait for each batch. It does nothing for other devices."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None

    def enter_thread(self) -> None:
        """Gives the prefetch thread a stream of its own, so that it never queues behind the model."""
        if self._stream is not None:
            torch.cuda.set_device(self._device)  # or pinning memory opens a context on GPU 0
            torch.cuda.set_stream(self._stream)

    def made(self) -> Any:
        """Records a CUDA event on the prefetch stream."""
        return None if self._stream is None else self._stream.record_event()

    def receive(self, batch: Batch, made: Any) -> None:
        """The trainer's stream waits for the batch, and the allocator for that stream. The host waits for neither."""
        if made is None:
            return
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(made)
        for column in batch.values():
            if isinstance(column, torch.Tensor) and not column.is_cpu:
                column.record_stream(stream)
