"""The thresholds of the dense estimator. They are the same for every part, and a model does not store them."""

from dataclasses import dataclass, field

from activepose.estimation.dense.configs.adjustment import AdjustmentConfig
from activepose.estimation.dense.configs.depth import DepthSearchConfig
from activepose.estimation.dense.configs.matching import MatchingConfig
from activepose.estimation.dense.configs.model_check import ModelCheckConfig
from activepose.estimation.dense.configs.photometric import PhotometricConfig
from activepose.estimation.dense.configs.pile_search import PileSearchConfig
from activepose.estimation.dense.configs.refinement import RefinementConfig
from activepose.estimation.dense.configs.scene_consistency import SceneConsistencyConfig
from activepose.estimation.dense.configs.single_view import SingleViewConfig
from activepose.estimation.dense.configs.verdicts import VerdictConfig


@dataclass(frozen=True, kw_only=True)
class DenseEstimatorConfig:
    """The thresholds of every stage.

    Attributes:
        same_pose_distance: Hypotheses nearer than this, by `ObjectModel.compute_pose_distance`, are merged.
        single_view: Selection within one view.
        depth_search: The search for poses in measured depth.
        pile_search: The depth search among many adjacent instances.
        matching: Association across views.
        photometric: The search by render-and-compare.
        refinement: The built-in refiner.
        adjustment: The joint solve of the camera poses and all instances.
        model_check: The test of the scene's assumptions.
        verdicts: Duplicate suppression and classification.
        scene_consistency: The selection of estimates that do not conflict.
    """

    same_pose_distance: float = 0.15
    single_view: SingleViewConfig = field(default_factory=SingleViewConfig)
    depth_search: DepthSearchConfig = field(default_factory=DepthSearchConfig)
    pile_search: PileSearchConfig = field(default_factory=PileSearchConfig)
    matching: MatchingConfig = field(default_factory=MatchingConfig)
    photometric: PhotometricConfig = field(default_factory=PhotometricConfig)
    refinement: RefinementConfig = field(default_factory=RefinementConfig)
    adjustment: AdjustmentConfig = field(default_factory=AdjustmentConfig)
    model_check: ModelCheckConfig = field(default_factory=ModelCheckConfig)
    verdicts: VerdictConfig = field(default_factory=VerdictConfig)
    scene_consistency: SceneConsistencyConfig = field(default_factory=SceneConsistencyConfig)
