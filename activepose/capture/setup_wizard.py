"""The interactive setup steps of `teach`."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from activepose.capture.arm import read_flange_pose
from activepose.capture.calibration.hand_eye import calibrate_hand_eye
from activepose.capture.calibration.hand_eye_files import write_hand_eye
from activepose.capture.calibration.intrinsics import calibrate_intrinsics, write_camera
from activepose.capture.calibration.patterns import PatternImage
from activepose.capture.calibration.target_localization import locate_target
from activepose.capture.calibration.targets import CalibrationTarget, TargetDetection, parse_target
from activepose.capture.cell import Cell
from activepose.capture.cell_editing import edit_cell
from activepose.capture.hardware import Hardware
from activepose.capture.image_grabber import ArmMovedError, grab_settled_frame
from activepose.capture.operators import SetupStep
from activepose.capture.pose_files import PoseRow, read_poses, write_poses
from activepose.dataset.real_images import encode_lossless_image
from activepose.errors import UserError
from activepose.geometry.cameras import Camera
from activepose.geometry.poses import Array, Pose, compute_view_alignment, invert_pose, make_pose, transform_points
from activepose.io.atomic import report_disk_full, write_atomic
from activepose.scenes.cell_schema import Box
from activepose.scenes.fields import PoseSpec
from activepose.scenes.schema import CAMERA

_TARGET_ON_TABLE = "Lay the target flat in the middle of the table, with its x arrow along the table's length."
_TARGET_ON_FLANGE = "Fix the target firmly to the flange."
_WORKSPACE_PADDING = 2e-4  # Meters. Keeps the recorded poses inside the box after rounding.
_SYSTEMATIC_FOCAL_LENGTH_SIGMA = 0.001  # Relative. Errors that all images share leave no residual in the fit.
_MAX_CALIBRATION_IMAGES = 200  # Beyond this, a failed calibration is not retried.


class _TargetView(NamedTuple):
    image: Array
    base_from_flange: Pose


@dataclass(frozen=True)
class _CachingTarget(CalibrationTarget):
    """Memoizes detection, because each image is used for the intrinsics, the hand-eye calibration and the table."""

    target: CalibrationTarget
    detection_cache: dict[bytes, TargetDetection | None] = field(default_factory=dict, compare=False)

    @property
    def symmetry_quarter_rotations(self) -> tuple[int, ...]:
        return self.target.symmetry_quarter_rotations

    def _detect_corners(self, gray: Array) -> TargetDetection | None:
        digest = hashlib.sha256(gray.tobytes()).digest()
        if digest not in self.detection_cache:
            self.detection_cache[digest] = self.target.detect(gray)
        return self.detection_cache[digest]

    def _draw_pattern(self) -> PatternImage:
        return self.target._draw_pattern()


class CellSetupWizard:
    """Runs the setup steps. Each saves its result to the cell file, and raises `UserError` if it cannot get one.

    Attributes:
        cell: The cell as last saved.
    """

    def __init__(self, cell: Cell, hardware: Hardware) -> None:
        self.cell = cell
        self._robot = hardware.robot
        self._camera = hardware.camera
        self._operator = hardware.operator
        self._table_views: list[_TargetView] = []  # Calibration views in which the target lay on the table.

    def teach_calibration(self) -> None:
        """Record views of the target in a new directory, and calibrate the intrinsics and the hand-eye transform."""
        cell = self.cell
        candidates = (cell.path.with_name(f"{cell.path.stem}-calibration-{index}") for index in itertools.count(1))
        output_directory = next(path for path in candidates if not path.exists())
        instruction = (
            f"{_TARGET_ON_TABLE if cell.mount == 'flange' else _TARGET_ON_FLANGE} Jog the arm to about 20 poses in "
            "which the camera sees it: near and far, tilted in all directions, rotated, and in each image corner."
        )
        views: dict[str, _TargetView] = {}  # By filename.
        while True:
            previous_view_count = len(views)
            for view in self._record_views("calibration", instruction):
                filename = f"{len(views) + 1:03d}.png"
                views[filename] = view
                with report_disk_full(output_directory):
                    output_directory.mkdir(exist_ok=True)
                write_atomic(output_directory / filename, encode_lossless_image(view.image)["colour"].data)
                pose_rows = [(name, saved_view.base_from_flange) for name, saved_view in views.items()]
                write_poses(output_directory / "poses.csv", pose_rows)
            if not views:
                raise UserError("No image of the target was recorded. Check cell.target, or skip this step.")
            try:
                dropped_images = self._calibrate_camera(output_directory)
                break
            except UserError as error:
                if len(views) == previous_view_count or len(views) > _MAX_CALIBRATION_IMAGES:
                    raise
                instruction = f"{error}\nRecord more poses, or type done to abort."
        if cell.mount == "flange":
            self._table_views = [view for filename, view in views.items() if filename not in dropped_images]

    def teach_table(self) -> None:
        """Measure `cell.table` from the target lying on it. Taught viewpoints keep their poses in the base frame."""
        cell = self.cell
        base_from_target = self._locate_target_on_table()
        base_from_table = base_from_target @ make_pose(translation=(0, 0, -self._operator.target_thickness()))
        changes: dict[str, Any] = {"cell.table": PoseSpec.from_matrix(base_from_table)}
        if cell.spec.table is not None:
            new_from_old = invert_pose(base_from_table) @ cell.base_from_table
            for transform_name, transform in cell.scene.spec.transform_sets.get("taught", {}).items():
                for body_name, move in transform.items():
                    if move.to is not None:
                        updated_pose = PoseSpec.from_matrix(new_from_old @ move.to.to_matrix())
                        changes[f"transform_sets.taught.{transform_name}.{body_name}.to"] = updated_pose
        self._save_changes(changes)
        self._update_fixed_camera_pose()

    def teach_viewpoints(self) -> None:
        """Record the transform set `taught`, or `cell.park` for an arm that only places bodies."""
        cell = self.cell
        carried_name = cell.carried_name
        if carried_name is None:
            if cell.spec.placing == "gripper":
                self._teach_park_pose()
            return
        if not set(cell.moved_names) <= {carried_name}:
            return  # A transform set that moves other bodies too cannot be taught by jogging.
        cell.require_field("cell.table", cell.spec.table, "Teach the table first")
        table_from_base = invert_pose(cell.base_from_table)
        flange_from_carried = cell.flange_from_carried
        purpose = "looks at the table" if carried_name == CAMERA else "shows the part to the camera"
        instruction = (
            f"Jog the arm to each pose in which it {purpose}: three or more, far apart. "
            "Record none to keep the file's viewpoints."
        )
        transforms = {}
        for number, base_from_flange in enumerate(self._record_poses("viewpoints", instruction), 1):
            table_from_carried = table_from_base @ base_from_flange @ flange_from_carried
            transforms[f"view_{number}"] = {carried_name: {"to": PoseSpec.from_matrix(table_from_carried)}}
        if transforms:
            self._save_changes({"transform_sets.taught": transforms, "transform_set": "taught"})

    def teach_workspace(self) -> None:
        """Set `cell.workspace` to the bounding box of the guarded points at the recorded poses."""
        instruction = "Jog the arm to two or more far corners of the space in which it may move, including the lowest."
        flange_poses = self._record_poses("workspace", instruction)
        if not flange_poses:
            return
        # The box includes the pendant's TCP, so that point must stay guarded even if the tool offset changes later.
        tool_point = tuple(self._robot.tool_offset()[:3, 3].round(4).tolist())
        extra_points = list(self.cell.spec.guarded)
        if any(tool_point) and tool_point not in extra_points:
            extra_points.append(tool_point)
        flange_points = np.array([*self.cell.guarded_points.values(), tool_point])
        base_points = np.vstack([transform_points(pose, flange_points) for pose in flange_poses])
        lower_bounds = (base_points.min(axis=0) - _WORKSPACE_PADDING).round(4)
        upper_bounds = (base_points.max(axis=0) + _WORKSPACE_PADDING).round(4)
        if len(flange_poses) < 2 or np.ptp(base_points, axis=0).min() < _WORKSPACE_PADDING:
            raise UserError("The recorded poses span no box. Teach the workspace again, with opposite corners.")
        self._save_changes(
            {
                "cell.workspace": Box(low=lower_bounds.tolist(), high=upper_bounds.tolist()),
                "cell.guarded": [list(point) for point in extra_points] or None,
            }
        )

    @cached_property
    def _target(self) -> CalibrationTarget:
        target = parse_target(self.cell.require_field("cell.target", self.cell.spec.target))
        return _CachingTarget(spec=target.spec, size=target.size, target=target)

    def _teach_park_pose(self) -> None:
        instruction = "Jog the arm to its parking pose, out of the camera's view. The last recorded pose is used."
        flange_poses = self._record_poses("viewpoints", instruction)
        if flange_poses:
            self._save_changes({"cell.park": PoseSpec.from_matrix(flange_poses[-1])})

    def _record_poses(self, step: SetupStep, instruction: str) -> list[Pose]:
        return [read_flange_pose(self._robot) for _ in self._operator.jog(step, instruction)]

    def _record_views(self, step: SetupStep, instruction: str) -> Iterator[_TargetView]:
        target = self._target
        view_count = 0
        for _ in self._operator.jog(step, instruction):
            try:
                frame, base_from_flange = grab_settled_frame(self.cell, self._robot, self._camera)
            except ArmMovedError as error:
                self._operator.tell(f"Not recorded. {error}")
                continue
            assert base_from_flange is not None
            if target.detect(frame.rgb) is None:
                self._operator.tell("Not recorded: the target was not detected in the image.")
                continue
            view_count += 1
            self._operator.tell(f"Recorded {view_count}.")
            yield _TargetView(image=frame.rgb, base_from_flange=base_from_flange)

    def _locate_target_on_table(self) -> Pose:
        """Return `base_from_target` for the target in the middle of the table."""
        cell = self.cell
        mount_from_camera, _ = cell.require_field("cell.hand_eye_file", cell.hand_eye, "Teach the calibration first")
        instruction = "Record it from a few sides."
        if cell.mount == "base":
            instruction = "Record it there, with the arm out of the way, and then at each corner of the table."
        views = self._table_views or list(self._record_views("table", f"{_TARGET_ON_TABLE} {instruction}"))
        images = [view.image for view in views]
        if cell.mount == "flange" or not views:  # Without views, `locate_target` raises the error.
            camera_poses = [view.base_from_flange @ mount_from_camera for view in views]
            return locate_target(images, camera_poses, cell.camera, self._target)
        target_poses = [locate_target([image], [mount_from_camera], cell.camera, self._target) for image in images]
        corners = [detection.points for image in images if (detection := self._target.detect(image))]
        return _fit_table_plane(target_poses, corners)

    def _calibrate_camera(self, directory: Path) -> dict[str, str]:
        """Calibrate from the views in `directory`, save the result, and return the reasons for dropped images."""
        cell = self.cell
        rows = read_poses(directory / "poses.csv")
        camera, focal_length_sigma = self._resolve_intrinsics(rows)
        calibration = calibrate_hand_eye(rows, camera, self._target, cell.mount, robot=cell.scene.spec.move_noise)
        for filename, reason in calibration.dropped.items():
            self._operator.tell(f"Dropped {filename}: {reason}")
        for warning in calibration.warnings:
            self._operator.tell(warning)
        uncertainty = calibration.uncertainty
        self._operator.tell(
            f"Hand-eye uncertainty: {1000 * uncertainty.position:.2f} mm and {uncertainty.angle_deg:.2f} degrees."
        )

        changes: dict[str, Any] = {}
        # The fit's uncertainty omits focus drift, so it never lowers the stated one.
        if focal_length_sigma is not None:
            stated_sigma = cell.scene.spec.acceptance.focal_length
            measured_sigma = math.hypot(focal_length_sigma, _SYSTEMATIC_FOCAL_LENGTH_SIGMA)
            changes["acceptance.focal_length"] = max(round(measured_sigma, 4), stated_sigma)
        if not cell.has_intrinsics:
            write_camera(directory / "camera.yaml", camera)
            changes["camera.file"] = f"{directory.name}/camera.yaml"
        write_hand_eye(directory / "hand-eye.yaml", calibration)
        self._save_changes(changes | {"cell.hand_eye": None, "cell.hand_eye_file": f"{directory.name}/hand-eye.yaml"})
        self._update_fixed_camera_pose()
        return calibration.dropped

    def _resolve_intrinsics(self, rows: Sequence[PoseRow]) -> tuple[Camera, float | None]:
        """Take the cell file's intrinsics, or else the device's, or else calibrate them from the images.

        Returns:
            The camera and, if it was calibrated here, the relative standard deviation of its focal length.
        """
        if self.cell.has_intrinsics:
            self._operator.tell(f"Using the intrinsics in {self.cell.path}.")
            return self.cell.camera, None
        device_intrinsics = self._camera.intrinsics()
        if device_intrinsics is not None:
            self._operator.tell("Using the intrinsics that the camera reports.")
            return device_intrinsics, None
        result = calibrate_intrinsics([row.image for row in rows if row.image], self._target)
        self._operator.tell(
            f"Intrinsics: focal length {result.camera.fx:.1f} px, reprojection error {result.residual_px:.2f} px."
        )
        for warning in result.warnings:
            self._operator.tell(warning)
        return result.camera, max(result.sigma_px[0] / result.camera.fx, result.sigma_px[1] / result.camera.fy)

    def _update_fixed_camera_pose(self) -> None:
        """Write `camera.pose`, so that training images are rendered from the measured viewpoint."""
        cell = self.cell
        if cell.mount == "base" and cell.spec.table is not None and cell.hand_eye is not None:
            table_from_camera = invert_pose(cell.base_from_table) @ cell.hand_eye[0]
            self._save_changes({"camera.pose": PoseSpec.from_matrix(table_from_camera)})

    def _save_changes(self, changes: dict[str, Any]) -> None:
        self.cell = edit_cell(self.cell.path, changes, self.cell)
        written_fields = [name for name, value in changes.items() if value]
        self._operator.tell(f"Wrote {', '.join(written_fields)} to {self.cell.path}.")


def _fit_table_plane(target_poses: Sequence[Pose], corners: Sequence[Array]) -> Pose:
    """Move the first target pose into the weighted least-squares plane through the corners of all target poses.

    A single image constrains the tilt poorly. Each corner is weighted by its image's corner count, because a pose from
    few corners is much less accurate.

    Args:
        target_poses: (4, 4) `base_from_target` in each image.
        corners: (n, 3) corners detected in each image, in the target frame.
    """
    first_from_base = invert_pose(target_poses[0])
    points = np.vstack(
        [
            transform_points(first_from_base @ pose, image_corners)
            for pose, image_corners in zip(target_poses, corners, strict=True)
        ]
    )
    corner_counts = [len(image_corners) for image_corners in corners]
    weights = np.repeat(corner_counts, corner_counts)[:, None]
    equations = np.insert(points, 2, 1, axis=1) * weights  # Columns: x, y, 1, z.
    slope_x, slope_y, height = np.linalg.lstsq(equations[:, :3], equations[:, 3])[0]
    normal = np.array([-slope_x, -slope_y, 1.0])
    return target_poses[0] @ make_pose(compute_view_alignment(normal), (0, 0, height))
