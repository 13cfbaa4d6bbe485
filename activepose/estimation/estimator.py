"""The interface that every estimation method implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from activepose.errors import UserError
from activepose.estimation.dense.contour_correction import ContourResiduals
from activepose.estimation.estimate import Estimate
from activepose.estimation.metadata import ModelMetadata
from activepose.estimation.observation import Observation
from activepose.estimation.tracking.track import Track
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene


@dataclass(frozen=True, kw_only=True)
class EstimatorCapabilities:
    """What a method needs and provides. Callers test these fields, never the method's name.

    Attributes:
        provides_covariance: Every estimate has a `covariance`.
        provides_verdicts: Estimates are classified by their fit to the images. Otherwise every estimate is
            `accepted`, unless its views disagree.
        supports_contour_correction: `measure_contour_residuals` is implemented.
        supports_tracking: `update_tracks` is implemented.
        requires_cell_poses: Every view needs the reported poses of the camera, of the part's frame and of the
            reference frame. Otherwise a BOP directory can be used, and fixtures may be left unreported.
        requires_trained_placement: The camera and the bodies must be placed as in the training scene.
        predictions_retain_images: A per-view prediction holds its image, so keeping many can exhaust memory.
    """

    provides_covariance: bool
    provides_verdicts: bool
    supports_contour_correction: bool
    supports_tracking: bool
    requires_cell_poses: bool
    requires_trained_placement: bool
    predictions_retain_images: bool


class Estimator[ViewPrediction](ABC):
    """A pose estimation method in two phases: predict from each view alone, then fuse the predictions."""

    capabilities: ClassVar[EstimatorCapabilities]

    @classmethod
    @abstractmethod
    def from_directory(cls, model_directory: Path, metadata: ModelMetadata, scene: Scene, device: str) -> Self:
        """Load a trained model.

        Args:
            model_directory: The directory with the ONNX graphs.
            metadata: The contents of its `model.json`.
            scene: The scene that the model was trained on.
            device: Where the networks run, as for `Model`.

        Returns:
            The estimator, which the caller closes.

        Raises:
            UserError: A file is missing or corrupt, or `device` is invalid or unavailable.
        """

    @staticmethod
    @abstractmethod
    def compute_training_image_size(scene: Scene) -> tuple[int, int]:
        """Return the (width, height) at which to render training images of `scene`."""

    @abstractmethod
    def validate_view(self, observed: Observed) -> str | None:
        """Return why a view with this camera and these reported poses cannot be used, or None if it can."""

    @abstractmethod
    def predict_view(self, observation: Observation) -> ViewPrediction:
        """Do all the work that needs only one view.

        Args:
            observation: A view that `validate_view` accepts.

        Returns:
            An input for `fuse_views`.
        """

    @abstractmethod
    def fuse_views(self, view_predictions: Sequence[ViewPrediction], relative_to: str | None = None) -> list[Estimate]:
        """Estimate poses from views of one static scene. The predictions can be fused again in any subset.

        Args:
            view_predictions: Results of `predict_view`.
            relative_to: The name of the reference frame. The default is the scene's.

        Returns:
            Every instance of every part, accepted or not, the best first.

        Raises:
            UserError: A view has no reported pose for the reference frame, or there are too many views.
        """

    def measure_contour_residuals(
        self, view_predictions: Sequence[ViewPrediction], estimate: Estimate
    ) -> ContourResiduals:
        """Measure the distances from the mesh's silhouette contour to the image edges, in an estimate's inlier views.

        Args:
            view_predictions: The predictions that were passed to `fuse_views`.
            estimate: One of its results.

        Returns:
            The residuals of all inlier views.

        Raises:
            UserError: `capabilities.supports_contour_correction` is false.
        """
        raise UserError(f"{type(self).__name__} does not measure contour residuals. Use a dense model.")

    def update_tracks(self, observation: Observation, tracks: Sequence[Track]) -> list[Track]:
        """Refine the previous frame's poses in a new frame, and search it if any is lost. See `Tracker`.

        Raises:
            UserError: `capabilities.supports_tracking` is false, or a track is invalid.
        """
        raise UserError(f"{type(self).__name__} cannot refine a previous pose. Use a dense model.")

    @abstractmethod
    def close(self) -> None:
        """Free the inference sessions and any OpenGL context. Call it once, and call no method afterward."""
