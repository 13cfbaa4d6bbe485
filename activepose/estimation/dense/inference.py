"""Inference with the detector and the correspondence head on ONNX Runtime, and decoding of their outputs."""

import math
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnxruntime
from scipy.special import expit

from activepose.estimation.dense.config import (
    CENTER_OFFSET_UNIT,
    CORRESPONDENCE_STRIDE,
    DETECTOR_STRIDE,
    LOG_SIZE_UNIT,
    MIN_CROWDED_COUNT,
    DenseConfig,
)
from activepose.estimation.dense.correspondences import CenterDetection, CorrespondencePrediction
from activepose.estimation.metadata import DETECTOR_FILENAME, NETWORK_FILENAME, QUANTIZED_FILENAMES, ModelMetadata
from activepose.estimation.onnx_session import CPU_DEVICE, open_onnx_session
from activepose.geometry.cameras import Camera, compute_grid_centers
from activepose.geometry.image_pyramid import ImagePyramid
from activepose.geometry.poses import Array

_MIN_DETECTION_LOGIT = math.log(0.02 / 0.98)
_MAX_PEAK_COUNT = 500  # For each object.
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_SUPPRESSION_DISTANCE = 0.2  # In diameters.
_MAX_CROWDED_CELL_COUNT = 3000
_CROWDED_SUPPRESSION_DISTANCE = 0.25
_MAX_DETECTOR_PIXELS = 1280 * 960  # A wide-angle image at the training focal length could be far larger.
_DETECTOR_SIZE_MULTIPLE = 16
_CANDIDATE_COUNT = 4  # Fragments kept for each cell.
_BATCH_SIZE = 32


class CorrespondenceOutputs(NamedTuple):
    """The correspondence head's outputs for one crop, in the graph's order.

    Attributes:
        presence_logits: (objects,) logit that each object is at the crop's center.
        center_offset: (3,) x and y offset in `CENTER_OFFSET_UNIT`, and log size in `LOG_SIZE_UNIT`.
        mask_logits: (2, side, side) visible and amodal masks.
        fragment_logits: (cells, MAX_FRAGMENT_COUNT) logits.
        anchor_offsets: (cells, MAX_FRAGMENT_COUNT, 3) offset from each anchor, in diameters.
        log_sigmas: (cells,) log standard deviation of an offset.
    """

    presence_logits: Array
    center_offset: Array
    mask_logits: Array
    fragment_logits: Array
    anchor_offsets: Array
    log_sigmas: Array


class DenseInference:
    """The `CorrespondencePredictor` that runs a model's ONNX graphs: on the CPU, the INT8 ones if it has them.

    Args:
        model_directory: The directory with the graphs.
        metadata: The contents of its `model.json`.
        config: The networks' geometry.
        device: Where the graphs run, as for `Model`.

    Raises:
        UserError: A graph is missing or corrupt, or `device` is invalid or unavailable.
    """

    def __init__(self, model_directory: Path, metadata: ModelMetadata, config: DenseConfig, device: str) -> None:
        self._config = config
        self._anchors = [np.array(body.anchors, np.float32) for body in config.bodies]
        self._crowded_names = {
            name for name, part in metadata.scene.parts.items() if part.count[1] >= MIN_CROWDED_COUNT
        }

        def open_graph(filename: str, digest: str | None) -> onnxruntime.InferenceSession:
            quantized_filename = QUANTIZED_FILENAMES[filename]
            if device == CPU_DEVICE and quantized_filename in metadata.quantized_digests:
                filename = quantized_filename
                digest = metadata.quantized_digests[filename]
            return open_onnx_session(model_directory / filename, digest, device)

        self._correspondence_session = open_graph(NETWORK_FILENAME, metadata.graph_digest)
        self._detector_session = open_graph(DETECTOR_FILENAME, metadata.finder_digest)
        self._training_focal_length = metadata.scene.camera.intrinsics.to_camera().resize_to(*config.image_size).fx

    def close(self) -> None:
        """Free both sessions, even if per-view predictions still refer to this object."""
        del self._correspondence_session
        del self._detector_session

    def detect_objects(self, pyramid: ImagePyramid, upscale_factor: float = 1.0) -> list[CenterDetection]:
        """Extract the peaks of the center heatmap, as in CenterNet. See `CorrespondencePredictor`."""
        scale = min(
            upscale_factor * self._training_focal_length / pyramid.camera.fx,
            math.sqrt(_MAX_DETECTOR_PIXELS / math.prod(pyramid.camera.size)),
        )
        image, camera = pyramid.resize_image(scale)
        padding = (0, -camera.height % _DETECTOR_SIZE_MULTIPLE), (0, -camera.width % _DETECTOR_SIZE_MULTIPLE), (0, 0)
        image = np.pad(image, padding)
        outputs = self._detector_session.run(None, {"picture": image[None]})
        logits, center_offsets, log_diameters = (batch[0] for batch in outputs)

        cell_centers = compute_grid_centers(image.shape[1], image.shape[0], DETECTOR_STRIDE)
        cell_centers = cell_centers.reshape(*logits.shape[1:], 2)
        detections: list[CenterDetection] = []
        for object_index, body in enumerate(self._config.bodies):
            heatmap = logits[object_index]
            is_candidate = heatmap > _MIN_DETECTION_LOGIT
            if body.name in self._crowded_names:  # The peaks of adjacent instances merge, so every cell votes.
                max_count = _MAX_CROWDED_CELL_COUNT
                suppression_distance = _CROWDED_SUPPRESSION_DISTANCE
            else:
                is_candidate &= heatmap == cv2.dilate(heatmap, _KERNEL_3X3)
                max_count = _MAX_PEAK_COUNT
                suppression_distance = _SUPPRESSION_DISTANCE
            cells = np.flatnonzero(is_candidate)
            y, x = np.divmod(cells[np.argsort(-heatmap.take(cells))[:max_count]], heatmap.shape[1])
            diameters_in_pixels = np.exp(log_diameters[object_index, y, x].clip(0, 8)).astype(float)[:, None]
            center_pixels = cell_centers[y, x] + diameters_in_pixels * center_offsets[object_index, :, y, x]
            centers = camera.unproject_pixels(center_pixels) * (camera.fx * body.diameter / diameters_in_pixels)
            scores = expit(heatmap[y, x]).tolist()
            detections += [
                CenterDetection(object_index=object_index, center=centers[index], score=scores[index])
                for index in _suppress_non_maxima(center_pixels, suppression_distance * diameters_in_pixels[:, 0])
            ]
        return sorted(detections, key=lambda detection: -detection.score)

    def predict_correspondences(
        self, pyramid: ImagePyramid, detections: Sequence[CenterDetection]
    ) -> list[CorrespondencePrediction]:
        """Run the correspondence head on batches of crops. See `CorrespondencePredictor`."""
        predictions = []
        for batch in batched(detections, _BATCH_SIZE, strict=False):
            cameras = [create_crop_camera(self._config, detection) for detection in batch]
            inputs = {
                "picture": np.stack([pyramid.warp_to_camera(camera) for camera in cameras]),
                "body": np.array([detection.object_index for detection in batch]),
            }
            batch_outputs = self._correspondence_session.run(None, inputs)
            for index, (detection, camera) in enumerate(zip(batch, cameras, strict=True)):
                outputs = CorrespondenceOutputs._make(output[index] for output in batch_outputs)
                anchors = self._anchors[detection.object_index]
                predictions.append(decode_correspondences(outputs, self._config, anchors, pyramid, detection, camera))
        return predictions


def _suppress_non_maxima(pixels: Array, radii: Array) -> list[int]:
    """Return the indices of the (n, 2) `pixels` that are outside the (n,) radius of each earlier one that is kept."""
    positions = pixels @ (1, 1j)
    is_remaining = np.ones(len(pixels), bool)
    kept_indices = []
    for index in range(len(pixels)):
        if is_remaining[index]:
            kept_indices.append(index)
            is_remaining &= np.abs(positions - positions[index]) >= radii[index]
    return kept_indices


def create_crop_camera(config: DenseConfig, detection: CenterDetection) -> Camera:
    """Return the camera of a crop that is centered on `detection`, in which the object spans `config.span` pixels."""
    pixel_size = config.bodies[detection.object_index].diameter / config.span
    return Camera.from_crop_center(detection.center, pixel_size, config.side)


def decode_correspondences(
    outputs: CorrespondenceOutputs,
    config: DenseConfig,
    anchors: Array,
    pyramid: ImagePyramid,
    detection: CenterDetection,
    camera: Camera,
) -> CorrespondencePrediction:
    """Convert the correspondence head's outputs to probabilities and points.

    Args:
        outputs: The outputs for one crop.
        config: The networks' geometry.
        anchors: (fragments, 3) anchors of the detected object.
        pyramid: The image that the crop is from.
        detection: The detection that the crop is centered on.
        camera: The crop's camera.

    Returns:
        The decoded prediction.
    """
    center_pixel = (config.side - 1) / 2 + CENTER_OFFSET_UNIT * config.span * outputs.center_offset[:2]
    depth_ratio = math.exp(-LOG_SIZE_UNIT * float(outputs.center_offset[2].clip(-5, 5)))
    grid_side = config.side // CORRESPONDENCE_STRIDE
    # This is the sigmoid. NumPy vectorizes tanh, and SciPy does not vectorize expit.
    visible_probabilities, amodal_probabilities = (
        0.5 + 0.5 * cv2.resize(mask, (grid_side, grid_side), interpolation=cv2.INTER_AREA).ravel()
        for mask in np.tanh(outputs.mask_logits / 2)
    )
    fragment_logits = outputs.fragment_logits[:, : len(anchors)]
    max_logits = np.take_along_axis(fragment_logits, fragment_logits.argmax(axis=1, keepdims=True), axis=1)
    fragment_probabilities = np.exp(fragment_logits - max_logits)
    fragment_probabilities /= fragment_probabilities @ np.ones((len(anchors), 1), np.float32)
    cell_indices = np.arange(len(fragment_probabilities))
    # Taking the maximum repeatedly is several times faster than sorting each cell.
    remaining_probabilities = fragment_probabilities.copy()
    candidates = np.empty((len(cell_indices), min(_CANDIDATE_COUNT, len(anchors))), np.intp)
    for rank in range(candidates.shape[1]):
        candidates[:, rank] = remaining_probabilities.argmax(axis=1)
        remaining_probabilities[cell_indices, candidates[:, rank]] = -1
    offset_indices = cell_indices[:, None] * outputs.anchor_offsets.shape[1] + candidates
    candidate_offsets = outputs.anchor_offsets.reshape(-1, 3).take(offset_indices, axis=0)
    return CorrespondencePrediction(
        object_index=detection.object_index,
        pyramid=pyramid,
        camera=camera,
        presence_probability=float(expit(outputs.presence_logits[detection.object_index])),
        center=camera.unproject_pixels(center_pixel) * detection.center[2] * depth_ratio,
        mask_logits=outputs.mask_logits,
        visible_probabilities=visible_probabilities,
        amodal_probabilities=amodal_probabilities,
        fragment_probabilities=fragment_probabilities,
        candidate_probabilities=fragment_probabilities[cell_indices[:, None], candidates],
        candidate_points=anchors.take(candidates, axis=0) + candidate_offsets,
        point_sigmas=np.exp(outputs.log_sigmas),
    )
