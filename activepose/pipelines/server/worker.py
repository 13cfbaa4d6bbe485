"""The queue of requests, and the one thread that runs the model and draws overlays."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from starlette.requests import ClientDisconnect

from activepose.estimation.model import Model
from activepose.pipelines.overlay import OverlayRenderer
from activepose.pipelines.server.preview import ServedResult, build_preview
from activepose.pipelines.server.responses import RequestError
from activepose.pipelines.server.schemas import Preview, StageSeconds
from activepose.pipelines.server.uploads import EstimateForm, estimate_uploads


class ModelWorker:
    """Runs requests one at a time, in order of arrival. Call its methods from one event loop, inside a `with` block.

    One thread does all decoding, estimation and drawing. The model already uses several cores, and the image readers
    change process-wide warning filters.

    Args:
        model: An open model, which stays open.
        queue_length: How many requests may wait while one is processed.

    Attributes:
        model: As given.
        queue_length: As given.
        pending_count: The number of requests that are waiting or being processed.

    Raises:
        UserError: The model needs a cell's reported poses, or OpenGL cannot start.
    """

    def __init__(self, model: Model, queue_length: int) -> None:
        model.check_camera_only_input("An uploaded image")
        self.model = model
        self.queue_length = queue_length
        self.pending_count = 0
        self._renderer = OverlayRenderer(model.scene)
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="activepose-model")
        self._lock = asyncio.Lock()
        self._latest_result: ServedResult | None = None
        self._preview: Preview | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._renderer.close()

    async def estimate_poses(self, form: EstimateForm, is_disconnected: Callable[[], Awaitable[bool]]) -> ServedResult:
        """Wait for the earlier requests, and process this one.

        Args:
            form: The request.
            is_disconnected: Tells whether the client has gone, in which case the work is skipped.

        Returns:
            The estimates and their timing.

        Raises:
            RequestError: The queue is full, or a field is invalid.
            ClientDisconnect: The client went away while the request was queued.
        """
        if self.pending_count > self.queue_length:
            raise RequestError.from_overload(f"the queue of {self.queue_length} requests is full")
        arrival_time = time.perf_counter()
        self.pending_count += 1
        try:
            async with self._lock:
                if await is_disconnected():
                    raise ClientDisconnect
                result = await asyncio.wrap_future(self._executor.submit(self._process_form, form, arrival_time))
                self._latest_result = result
                return result
        finally:
            self.pending_count -= 1

    async def get_preview(self, known_id: str) -> Preview | None:
        """Return the latest result with its overlays, or None if there is none or its id is `known_id`.

        Overlays are drawn on demand, once for each result, so they cost nothing while no page is open.
        """
        if self._latest_result is None or self._latest_result.id == known_id:
            return None
        async with self._lock:
            result = self._latest_result
            if self._preview is None or self._preview.id != result.id:
                self._preview = await asyncio.wrap_future(self._executor.submit(build_preview, result, self._renderer))
            return self._preview

    def _process_form(self, form: EstimateForm, arrival_time: float) -> ServedResult:
        start_time = time.perf_counter()
        results = estimate_uploads(self.model, form)
        estimate_seconds = results.group_pose.seconds
        seconds = StageSeconds(
            queue=start_time - arrival_time,
            decode=time.perf_counter() - start_time - estimate_seconds,
            estimate=estimate_seconds,
        )
        image_names = [upload.filename or "image" for upload in form.image]
        return ServedResult(results=results, image_names=image_names, seconds=seconds)
