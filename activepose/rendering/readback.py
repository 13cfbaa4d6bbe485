"""Asynchronous read-back: framebuffer windows are copied into pixel buffers, and each buffer is downloaded once."""

from collections.abc import Callable
from dataclasses import dataclass

import moderngl
import numpy as np

from activepose.geometry.poses import Array
from activepose.rendering.context import ContextBinding
from activepose.rendering.windows import Window

# The result of submitted work. Calling it blocks until the device has finished that work.
type Deferred[Result] = Callable[[], Result]

MIN_BUFFER_BYTES = 4 << 20
ROW_ALIGNMENT_BYTES = 4
OFFSET_ALIGNMENT_BYTES = 256
NUMPY_DTYPES: dict[str, np.dtype] = {"f1": np.dtype(np.uint8), "f4": np.dtype(np.float32)}


@dataclass(eq=False)
class _Transfer:
    """The consecutive reads that share one pixel buffer."""

    device_buffer: moderngl.Buffer
    used_bytes: int = 0
    host_bytes: Array | None = None


class ReadbackQueue:
    """Queues reads without waiting for the device. All reads in one pixel buffer share one synchronization."""

    def __init__(self, binding: ContextBinding) -> None:
        self._binding = binding
        self._open_transfer: _Transfer | None = None
        self._free_buffers: list[moderngl.Buffer] = []

    def submit_read(self, target: moderngl.Framebuffer, window: Window, attachment: int = 0) -> Deferred[Array]:
        """Queue a copy of a framebuffer's window. The context must be bound.

        Args:
            target: A framebuffer without multisampling. It can be drawn to again as soon as this call returns.
            window: The pixels to read, inside `target`.
            attachment: The index of the color attachment.

        Returns:
            The deferred (height, width, components) pixels, as uint8 or float32 according to the attachment.
        """
        source = target.color_attachments[attachment]
        components = source.components
        dtype = NUMPY_DTYPES[source.dtype]
        width, height = window.size
        pixel_bytes = components * dtype.itemsize
        row_bytes = _round_up(width * pixel_bytes, ROW_ALIGNMENT_BYTES)
        byte_count = _round_up(height * row_bytes, OFFSET_ALIGNMENT_BYTES)
        transfer = self._get_transfer(byte_count)
        offset = transfer.used_bytes
        transfer.used_bytes += byte_count
        target.read_into(
            transfer.device_buffer,
            viewport=window.viewport,
            components=components,
            attachment=attachment,
            alignment=ROW_ALIGNMENT_BYTES,
            dtype=source.dtype,
            write_offset=offset,
        )
        strides = (row_bytes, pixel_bytes, dtype.itemsize)
        shape = (height, width, components)
        return lambda: np.ndarray(shape, dtype, self._download_transfer(transfer).data, offset, strides)

    def end_batch(self) -> None:
        """Send later reads to another pixel buffer, so that the results of earlier ones do not wait for them."""
        self._open_transfer = None

    def _get_transfer(self, byte_count: int) -> _Transfer:
        transfer = self._open_transfer
        if transfer is None or transfer.used_bytes + byte_count > transfer.device_buffer.size:
            transfer = _Transfer(device_buffer=self._acquire_buffer(byte_count))
            self._open_transfer = transfer
        return transfer

    def _acquire_buffer(self, byte_count: int) -> moderngl.Buffer:
        while self._free_buffers:
            buffer = self._free_buffers.pop()
            if buffer.size >= byte_count:
                return buffer
            # The next `context.gc()` frees it. After an explicit `release`, that call would raise.
        return self._binding.context.buffer(reserve=max(byte_count, MIN_BUFFER_BYTES), dynamic=True)

    def _download_transfer(self, transfer: _Transfer) -> Array:
        if transfer.host_bytes is None:
            if transfer is self._open_transfer:
                self.end_batch()
            host_bytes = np.empty(transfer.used_bytes, np.uint8)
            with self._binding:
                transfer.device_buffer.read_into(host_bytes, size=transfer.used_bytes)
            transfer.host_bytes = host_bytes
            self._free_buffers.append(transfer.device_buffer)
        return transfer.host_bytes


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
