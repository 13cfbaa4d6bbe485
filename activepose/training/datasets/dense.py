"""Decode a dataset into fixed-shape records, which `DenseTransform` turns into inputs and targets."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from activepose.dataset.crops import MIN_VISIBLE_FRACTION, ObjectCrop
from activepose.dataset.reader import Dataset, Sample
from activepose.dataset.subsets import DatasetSubset
from activepose.errors import UserError
from activepose.estimation.dense.config import DenseConfig
from activepose.geometry.poses import Array, invert_pose, transform_points
from activepose.scenes.scene import Scene
from activepose.training.augmentation.config import select_augmentation
from activepose.training.datasets.base import TrainingDataset
from activepose.training.datasets.dense_transform import DenseTransform

_CROPS_PER_RECORD = 2
_COLORS_PER_RECORD = 4
_NEGATIVE_CROP_ZOOM = 1.15


class DenseDataset(TrainingDataset):
    """Each record has two crops and one full image, not yet augmented. Held-out records are deterministic."""

    def __init__(self, dataset: Dataset, scene: Scene, config: DenseConfig, subset: DatasetSubset) -> None:
        crop_counts = dataset.get_row_counts("close_ups")
        if not crop_counts.any():
            raise UserError(
                f"{dataset.directories[0]} has no close-ups, which the dense network trains on. "
                "Generate a dataset with close-ups, or set model.network to glimpse to train the less accurate ITDR "
                "method."
            )
        self.image_indices = dataset.find_labeled_images(subset)
        augmentation = select_augmentation(scene)
        self.transform = DenseTransform(config, subset == "train", augmentation)
        self._visibility_exponent = augmentation.visibility_exponent if subset == "train" else 0.0
        self._dataset = dataset
        self._config = config
        self._is_training = subset == "train"
        self._native_focal_length = scene.camera.fx
        self._max_instance_count = int(dataset.get_row_counts("truth_instances").max(initial=1))
        crop_image_indices = np.repeat(self.image_indices, crop_counts[self.image_indices])
        crop_indices = np.arange(len(crop_image_indices)) - np.searchsorted(crop_image_indices, crop_image_indices)
        crops = np.column_stack([crop_image_indices, crop_indices]).astype(np.int32)
        # A record takes consecutive crops, since those of one image are decoded together.
        record_count = -(-len(crops) // _CROPS_PER_RECORD)
        self._crop_keys = np.random.default_rng(0).permutation(np.resize(crops, (record_count, _CROPS_PER_RECORD, 2)))
        self._object_indices = {scene.bodies[body.name].id: index for index, body in enumerate(config.bodies)}
        # A real image shows the part's true colors, which are worth learning even if the mesh has none.
        self._any_hue_directories = {
            directory
            for directory, manifest in zip(dataset.directories, dataset.manifests, strict=True)
            if manifest.recipe and not scene.has_known_colors
        }

    def __len__(self) -> int:
        return len(self._crop_keys)

    def __getitem__(self, index: int) -> dict[str, Array]:
        seed = int(torch.randint(1 << 62, ())) if self._is_training else 0
        rng = np.random.default_rng((index, seed))
        crop_keys = self._crop_keys[index].tolist()
        samples = {image_index: self._dataset[image_index] for image_index, _ in crop_keys}
        crops = [self._read_crop(samples[image_index], crop_index, rng) for image_index, crop_index in crop_keys]
        # Stratified sampling, so that one epoch repeats few images.
        position = (index * len(self.image_indices) + rng.integers(len(self.image_indices))) // len(self)
        record = self._read_image(self._dataset[int(self.image_indices[position])], rng)
        record |= {f"crop_{name}": np.array([crop[name] for crop in crops]) for name in crops[0]}
        record["seed"] = np.array(rng.integers(1 << 62))
        return {name: value.astype(np.float32) if value.dtype == float else value for name, value in record.items()}

    def _read_crop(self, sample: Sample, crop_index: int, rng: np.random.Generator) -> dict[str, Array]:
        assert sample.truth is not None
        crop = sample.close_ups[crop_index]
        if crop.instance and self._visibility_exponent:
            crop = draw_crop_by_visibility(sample.close_ups, self._visibility_exponent, rng)
        camera = crop.camera
        object_index = int(rng.integers(len(self._config.bodies)))
        center_pixel = np.full(2, (camera.width - 1) / 2)
        zoom = _NEGATIVE_CROP_ZOOM
        pixels_per_meter = 0.0
        normalized_from_camera = np.zeros((3, 4))
        if crop.instance:
            object_index = self._object_indices[sample.truth.instances[crop.instance - 1].id]
            object_config = self._config.bodies[object_index]
            center = transform_points(crop.camera_from_body, np.array(object_config.centre))
            center_pixel = camera.project(center)
            pixels_per_meter = camera.fx / center[2]
            zoom = pixels_per_meter * object_config.diameter / self._config.span
            normalized_from_camera = invert_pose(crop.camera_from_body)[:3] / object_config.diameter
            normalized_from_camera[:, 3] -= np.array(object_config.centre) / object_config.diameter
        image_camera = sample.observed.camera
        image_corners = image_camera.unproject_pixels(np.array([(0, 0), image_camera.size]) - 0.5)
        return {
            "rgba": _append_mask_channel(crop.colour, crop.mask),
            "depth": crop.depth,
            "object_index": np.array(object_index),
            "is_positive": np.array(crop.instance > 0),
            "center": center_pixel,
            "zoom": np.array(zoom),  # source pixels for each input pixel
            "pixels_per_meter": np.array(pixels_per_meter),
            "magnification": np.array(camera.fx / self._native_focal_length),
            "intrinsics": np.array([(camera.fx, camera.fy), (camera.cx, camera.cy)]),
            "normalized_from_camera": normalized_from_camera,  # to the object's center, in diameters
            "image_bounds": camera.project(image_corners),
            "any_hue": self._allows_any_hue(sample),
        }

    def _read_image(self, sample: Sample, rng: np.random.Generator) -> dict[str, Array]:
        """Read a full image. Pixel coordinates are those after uniform scaling to the config's image width."""
        truth = sample.truth
        assert truth is not None and sample.mask is not None
        camera = sample.observed.camera
        scale = self._config.image_size[0] / camera.width
        object_indices = np.full(self._max_instance_count, -1)
        centers = np.zeros((self._max_instance_count, 2))
        diameters = np.ones(self._max_instance_count)
        is_visible = np.zeros(self._max_instance_count, bool)
        camera_from_world = invert_pose(truth.world_from_camera)
        for index, instance in enumerate(truth.instances):
            object_indices[index] = self._object_indices[instance.id]
            object_config = self._config.bodies[object_indices[index]]
            center = transform_points(camera_from_world @ instance.world_from_body, np.array(object_config.centre))
            center[2] = max(center[2], 1e-3)
            centers[index] = (camera.project(center) + 0.5) * scale - 0.5
            diameters[index] = scale * camera.fx * object_config.diameter / center[2]
            is_visible[index] = instance.visibility.visible_fraction > MIN_VISIBLE_FRACTION

        rgba = _append_mask_channel(sample.undistorted, sample.mask > 0)
        sparse_rgb = sample.undistorted[::3, ::3]
        sparse_mask = sample.mask[::3, ::3]
        labels = rng.permutation(np.unique(sparse_mask[sparse_mask > 0]))[:_COLORS_PER_RECORD]
        colors = [sparse_rgb[sparse_mask == label].mean(axis=0) for label in labels] or [np.full(3, -1.0)]
        return {
            "image_rgba": cv2.resize(rgba, self._config.image_size, interpolation=cv2.INTER_AREA),
            "image_size": scale * np.array(camera.size),
            "image_any_hue": self._allows_any_hue(sample),
            "object_colors": np.resize(colors, (_COLORS_PER_RECORD, 3)),
            "instance_object_indices": object_indices,
            "instance_centers": centers,
            "instance_diameters": diameters,
            "instance_is_visible": is_visible,
        }

    def _allows_any_hue(self, sample: Sample) -> Array:
        return np.array(sample.shard.path.parent in self._any_hue_directories)


def draw_crop_by_visibility(crops: Sequence[ObjectCrop], exponent: float, rng: np.random.Generator) -> ObjectCrop:
    """Draw one of the crops that show an instance, in proportion to its visible fraction to the power `exponent`."""
    candidates = [crop for crop in crops if crop.instance]
    fractions = [(1 + np.count_nonzero(crop.mask)) / (1 + np.count_nonzero(crop.depth)) for crop in candidates]
    weights = np.power(fractions, exponent)
    return candidates[rng.choice(len(candidates), p=weights / weights.sum())]


def _append_mask_channel(rgb: Array, mask: Array) -> Array:
    return cv2.insertChannel(mask * np.uint8(255), cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA), 3)
