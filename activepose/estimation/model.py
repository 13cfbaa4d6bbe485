"""A trained model of any method, run on ONNX Runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from activepose.arguments import validate_arguments
from activepose.dataset.reader import Dataset
from activepose.dataset.subsets import is_in_subset
from activepose.dataset.view_source import BopDirectory, ViewSource
from activepose.errors import UserError
from activepose.estimation.camera_inputs import CameraInput
from activepose.estimation.dense.contour_correction import ContourResiduals
from activepose.estimation.estimate import Estimate
from activepose.estimation.estimator import Estimator
from activepose.estimation.group_inputs import build_observations
from activepose.estimation.image_inputs import ImageInput
from activepose.estimation.metadata import ModelMetadata
from activepose.estimation.methods import ESTIMATOR_CLASSES
from activepose.estimation.observation import Observation
from activepose.estimation.onnx_session import CPU_DEVICE
from activepose.estimation.part_pose import PartPose, extract_tracks
from activepose.estimation.tracking.track import start_track
from activepose.estimation.view_validation import convert_gray_to_rgb, find_image_error, normalize_depth
from activepose.geometry.poses import Array
from activepose.scenes.observed import Observed
from activepose.scenes.storage import StoredScene

_BOUNDS_TOLERANCE = 0.05  # As a fraction of the mesh's radius.


class Model:
    """A trained model. `close`, or the end of a `with` block, frees its ONNX sessions and its OpenGL context.

    Args:
        directory: A model directory.
        device: Where the networks run: "cpu", or "cuda" or "cuda:N" with the package onnxruntime-gpu.

    Attributes:
        directory: As given.
        device: As given.
        name: The directory's name.
        metadata: The contents of `model.json`.
        method: The method's name, for display.
        capabilities: What the method needs and provides.
        scene: The scene that the model was trained on.

    Raises:
        UserError: `directory` is not a model directory, one of its files is corrupt, or `device` is invalid or
            unavailable.
    """

    @validate_arguments
    def __init__(self, directory: Path | str, *, device: str = CPU_DEVICE) -> None:
        self.directory = Path(directory)
        self.device = device
        self.name = self.directory.resolve().name
        self.metadata = ModelMetadata.from_directory(self.directory)
        self.method = self.metadata.method
        self.scene = self.metadata.load_scene(self.directory)
        estimator_class = ESTIMATOR_CLASSES[self.method]
        self.capabilities = estimator_class.capabilities
        self._estimator = estimator_class.from_directory(self.directory, self.metadata, self.scene, device)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the ONNX sessions and the OpenGL context. Estimates stay valid, and closing again has no effect."""
        if not self._is_closed:
            self._is_closed = True
            self._estimator.close()

    def estimate_poses(
        self,
        image: ImageInput | Sequence[ImageInput],
        camera: CameraInput,
        *,
        depth: ImageInput | Sequence[ImageInput | None] | None = None,
        depth_scale: float | None = None,
        distortion: ArrayLike | None = None,
        camera_pose: ArrayLike | Sequence[ArrayLike] | None = None,
        previous: PartPose | Sequence[PartPose] | None = None,
    ) -> list[PartPose]:
        """Estimate the pose of every instance of every part from any calibrated camera's images.

        Args:
            image: A (height, width, 3) uint8 array in RGB order: OpenCV's BGR must be reversed. Gray, RGBA, uint16
                and 0-to-1 float arrays, Pillow images and files are converted. A list is one group of views of a
                static scene, and `depth` and `camera_pose` are then lists of the same length.
            camera: The (3, 3) camera matrix in pixels, a `Camera`, or a camera file.
            depth: (height, width) z, registered to the image, as an array or a file. Zero means no measurement.
            depth_scale: Meters per unit of `depth`. Integers require it. For floats, None means meters.
            distortion: Coefficients in OpenCV's order, if `camera` has none.
            camera_pose: (4, 4) `world_from_camera` in meters, with OpenCV's camera axes. Several images require it.
            previous: Results for the previous frame of a video. They are only refined, and the one image is searched
                only if a part is lost or none is tracked. `PartPose.tracking_status` tells which happened.

        Returns:
            All poses, accepted or not, the best first. With `previous`, tracked poses precede new ones.

        Raises:
            UserError: An argument is invalid, the method needs a cell's reported poses, or the model is closed.
        """
        if previous is not None and not self.capabilities.supports_tracking:
            raise UserError(
                f"previous is set, but {self.method} cannot track: it has no refinement stage. Use a dense model.",
                parameters=["previous"],
            )
        self.check_camera_only_input("An image with only a camera")
        observations = build_observations(
            image, camera, depth=depth, depth_scale=depth_scale, distortion=distortion, camera_pose=camera_pose
        )
        if previous is None:
            estimates = self.fuse_views([self.predict_view(observation) for observation in observations])
            tracks = [start_track(estimate) for estimate in estimates]
        elif len(observations) == 1:
            observation = self._validate_observation(observations[0])
            tracks = self._get_open_estimator().update_tracks(observation, extract_tracks(previous))
        else:
            raise UserError(
                f"previous requires one image, got a group of {len(observations)}. Make one call for each frame.",
                parameters=["previous"],
            )
        observed_views = tuple(observation.observed for observation in observations)
        return [PartPose(estimate=track.estimate, observed_views=observed_views, track=track) for track in tracks]

    def estimate(
        self,
        images: Sequence[Array],
        transforms: Sequence[Observed | str],
        *,
        depths: Sequence[Array | None] | None = None,
    ) -> Estimate | None:
        """Return the best accepted result of `estimate_all`, which has the same arguments and errors, or None."""
        estimates = self.estimate_all(images, transforms, depths=depths)
        return next((estimate for estimate in estimates if estimate.accepted), None)

    @validate_arguments
    def estimate_all(
        self,
        images: Sequence[Array],
        transforms: Sequence[Observed | str],
        relative_to: str | None = None,
        *,
        depths: Sequence[Array | None] | None = None,
    ) -> list[Estimate]:
        """Estimate the pose of every instance of every part from images of one static scene.

        Args:
            images: (height, width, 3) uint8 RGB images, or (height, width) gray ones.
            transforms: For each image, what the cell reported, or the name of the scene's transform.
            relative_to: A reference frame to use instead of the scene's, for example when the cell does not report
                that fixture's pose.
            depths: For each image, its depth in meters as in `Observation`, or None.

        Returns:
            All estimates, accepted or not, the best first.

        Raises:
            UserError: An argument has a wrong type, the lengths differ, a view is invalid, or the model is closed.
        """
        if len(images) != len(transforms):
            raise UserError(
                f"images and transforms must have the same length, got {len(images)} and {len(transforms)}."
            )
        if depths is not None and len(depths) != len(images):
            raise UserError(f"images and depths must have the same length, got {len(images)} and {len(depths)}.")
        views = [self.scene.observed(view) if isinstance(view, str) else view for view in transforms]
        view_predictions = [
            self.predict_view(Observation(rgb=image, observed=observed, depth=depth))
            for image, observed, depth in zip(images, views, depths or [None] * len(images), strict=True)
        ]
        return self.fuse_views(view_predictions, relative_to)

    @validate_arguments
    def predict_view(self, observation: Observation) -> Any:
        """Validate one view, and do all the work that needs no other view.

        Args:
            observation: The image with its camera and reported poses.

        Returns:
            An opaque input for `fuse_views`.

        Raises:
            UserError: The view is invalid for this model, or the model is closed.
        """
        return self._get_open_estimator().predict_view(self._validate_observation(observation))

    @validate_arguments
    def fuse_views(self, view_predictions: Sequence[Any], relative_to: str | None = None) -> list[Estimate]:
        """Estimate poses from results of `predict_view`. See `Estimator.fuse_views`."""
        return self._get_open_estimator().fuse_views(view_predictions, relative_to)

    def measure_contour_residuals(self, view_predictions: Sequence[Any], estimate: Estimate) -> ContourResiduals:
        """Measure how far image edges are from an estimate's contour. See `Estimator.measure_contour_residuals`."""
        return self._get_open_estimator().measure_contour_residuals(view_predictions, estimate)

    def check_data(self, dataset: ViewSource) -> None:
        """Check that the labels of a dataset or a BOP directory mean the same as the model's poses.

        `predict_view` checks the camera and the reported poses of each image.

        Args:
            dataset: The data to estimate from.

        Raises:
            UserError: The data is incompatible with the model.
        """
        if isinstance(dataset, BopDirectory):
            self.check_parts(dataset.source, dataset.bounds)
        elif dataset.has_cell_poses:
            self.check_scene(dataset.manifest, dataset.source)
        else:
            part_specs = dataset.manifest.scene.parts
            bounds = {spec.id or 0: dataset.meshes[name].bounds for name, spec in part_specs.items()}
            self.check_parts(dataset.source, bounds)

    def check_scene(self, data_scene: StoredScene, source: Path) -> None:
        """Check that a scene is compatible with the model's.

        Args:
            data_scene: The scene of a dataset or a cell.
            source: Its path, for the error message.

        Raises:
            UserError: The labels differ, or the placement differs and the method depends on it.
        """
        conflict = self.metadata.find_label_conflict(data_scene)
        if not conflict and self.capabilities.requires_trained_placement:
            conflict = self.metadata.find_placement_conflict(data_scene)
        if conflict:
            raise UserError(f"{self.directory} does not fit {source}: {conflict}. Train a model on that scene.")

    def check_camera_only_input(self, input_name: str) -> None:
        """Raise `UserError`, naming `input_name`, if the method needs more reported poses than the camera's."""
        if self.capabilities.requires_cell_poses:
            raise UserError(f"{input_name} has no reported cell poses, which {self.method} needs. Use a dense model.")

    def check_parts(self, data_directory: Path, bounds: Mapping[int, Array]) -> None:
        """Check that images without cell poses show the model's parts.

        Args:
            data_directory: The data's path, for the error message.
            bounds: (2, 3) bounding box of each object id in the data, in meters.

        Raises:
            UserError: The method requires cell poses, or a part's id has other bounds in the data.
        """
        self.check_camera_only_input(str(data_directory))
        for name, part in self.scene.parts.items():
            if part.id not in bounds:
                continue
            bounds_difference = bounds[part.id] - part.mesh.bounds
            if np.abs(bounds_difference).max() > _BOUNDS_TOLERANCE * part.mesh.radius:
                raise UserError(
                    f"{self.directory} does not fit {data_directory}: object {part.id} there has another size or "
                    f"origin than {name}. Train on that directory's own mesh, or set the part's id."
                )

    def compute_training_group_mask(self, dataset: Dataset) -> Array:
        """Find the groups of a dataset that the model was trained on.

        Args:
            dataset: Rendered or captured groups.

        Returns:
            (group_count,) bool mask.
        """
        directory_indices, group_indices = dataset.group_keys.T
        trained_counts: dict[tuple[int, str], int] = {}
        for source in self.metadata.sources:
            key = (source.seed, source.split)
            trained_counts[key] = max(trained_counts.get(key, 0), source.groups)
        counts_by_directory = [
            trained_counts.get((manifest.recipe.seed, manifest.recipe.split), 0) if manifest.recipe else 0
            for manifest in dataset.manifests
        ]
        is_trained_render = group_indices < np.array(counts_by_directory)[directory_indices]

        trained_shard_names = set(self.metadata.photographs)
        is_trained_capture = [
            str(shard) in trained_shard_names
            for shard in dataset.shard_names
            for _ in range(shard.first_group, shard.stop_group)
        ]
        return (is_trained_render | np.array(is_trained_capture, bool)) & is_in_subset(group_indices, "train")

    def _validate_observation(self, observation: Observation) -> Observation:
        """Return the view in the form that estimators receive, or raise `UserError`."""
        estimator = self._get_open_estimator()
        observed = observation.observed
        observation = replace(observation, rgb=convert_gray_to_rgb(observation.rgb))
        if error := find_image_error(observation.rgb, observed) or estimator.validate_view(observed):
            raise UserError(f'{self.directory} cannot take the image "{observed.transform}": {error}.')
        if observation.depth is not None:
            try:
                depth = normalize_depth(observation.depth, observed.camera, self.scene)
            except UserError as depth_error:
                message = f'{self.directory} cannot take the image "{observed.transform}": {depth_error}'
                raise UserError(message, parameters=depth_error.parameters) from None
            observation = replace(observation, depth=depth)
        return observation

    def _get_open_estimator(self) -> Estimator[Any]:
        if self._is_closed:
            raise UserError(f"The model {self.directory} is closed. Create a new Model to estimate again.")
        return self._estimator
