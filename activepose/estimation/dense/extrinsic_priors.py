"""The prior on the errors of a group's reported poses: as the cell states it, or wide if nothing states it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from activepose.estimation.dense.configs.adjustment import AdjustmentConfig
from activepose.optimization.pose_solver import ExtrinsicErrorModel, ExtrinsicPrior
from activepose.scenes.observed import Observed
from activepose.scenes.scene import Scene
from activepose.scenes.schema import CAMERA


def create_extrinsic_prior(scene: Scene, views: Sequence[Observed], config: AdjustmentConfig) -> ExtrinsicPrior:
    """Create the prior that holds before any body is seen.

    Args:
        scene: Tells which frames move.
        views: The reported poses of each view.
        config: The noise of camera poses with no stated uncertainty.

    Returns:
        The stated prior. For several noisy camera poses with neither a cell nor a calibration, as in BOP, a wide one
        with `is_noise_estimated` set. It has a mount error, since such poses are often those of another sensor.
    """
    carrier_names = _find_carrier_names(scene, views)
    if len(views) == 1 or any(
        view.has_cell_poses or any(view.mount_sigma) or not any(view.move_sigma) for view in views
    ):
        return ExtrinsicPrior.from_error_model(ExtrinsicErrorModel(views, carrier_names))
    mounted_views = [replace(view, mount_sigma=config.median_mount_sigma) for view in views]
    prior = ExtrinsicPrior.from_error_model(ExtrinsicErrorModel(mounted_views, carrier_names))
    return replace(prior, information=prior.information / config.initial_noise_factor**2, is_noise_estimated=True)


def _find_carrier_names(scene: Scene, views: Sequence[Observed]) -> dict[str, str]:
    """Map the camera and each body that moves to the frame that carries it: its holder, or else itself."""
    first_view = views[0]
    if first_view.has_cell_poses:
        moving_names = {name for transform in scene.spec.transforms.values() for name in transform}
        holder_names = {name: part.grasp.fixture for name, part in scene.spec.parts.items() if part.grasp}
    else:
        moving_names = {CAMERA}
        holder_names = {}
    for name in (CAMERA, *first_view.world_from_frame):
        if any(not np.array_equal(view.get_world_pose(name), first_view.get_world_pose(name)) for view in views):
            moving_names.add(name)
    carrier_names = {name: holder_names.get(name, name) for name in (CAMERA, *scene.bodies)}
    return {name: carrier_name for name, carrier_name in carrier_names.items() if carrier_name in moving_names}
