"""The peers of depth_peers.py, which runs this file in their own environment. It does not import activepose.

    python depth_peer_methods.py JOB_DIRECTORY METHOD SETTINGS_JSON FRAME_INDEX...

JOB_DIRECTORY holds `part_ID.npz` and `frame_INDEX.npz`, and receives `results.json`. All lengths are in meters.
"""

import itertools
import json
import sys
import time
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import open3d as o3d

registration = o3d.pipelines.registration

PLANE_TOLERANCE = 0.008
MAX_PLANE_SAMPLES = 5000
TABLE_MARGIN = 0.15  # Objects hide the far side of the table.
SENSOR_TOLERANCE = 0.005  # At 1 m. It grows with the square of the distance.
FINE_VOXEL_DIAMETERS = 0.02  # The resolution for normals, ICP and verification.
INLIER_DIAMETERS = 0.02
FREE_SPACE_WEIGHT = 2.0
MAX_SHARED_FRACTION = 0.3  # Of a pose's inliers that better poses may explain already.
MIN_POINT_COUNT = 20
MAX_PPF_GRID_CELLS = 100  # Along each axis. OpenCV allocates every cell.


def make_cloud(points_with_normals: np.ndarray) -> o3d.geometry.PointCloud:
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points_with_normals[:, :3].astype(float)))
    cloud.normals = o3d.utility.Vector3dVector(points_with_normals[:, 3:].astype(float))
    return cloud


def downsample_points(points_with_normals: np.ndarray, voxel_size: float) -> np.ndarray:
    """Keep one row of (n, 6) points with normals in each voxel. Averaging would cancel a thin wall's normals."""
    voxels = np.floor(points_with_normals[:, :3] / voxel_size).astype(np.int64)
    return points_with_normals[np.unique(voxels @ (1, 1 << 20, 1 << 40), return_index=True)[1]]


def transform_points(pose: np.ndarray, points_with_normals: np.ndarray) -> np.ndarray:
    rotation = pose[:3, :3]
    return np.hstack([points_with_normals[:, :3] @ rotation.T + pose[:3, 3], points_with_normals[:, 3:] @ rotation.T])


class Part:
    """A part's (n, 6) surface samples with outward normals, centered on the origin."""

    def __init__(self, path: Path) -> None:
        arrays = np.load(path)
        self.diameter = float(arrays["diameter"])
        self.dense_points = arrays["points"]
        self.points = downsample_points(self.dense_points, FINE_VOXEL_DIAMETERS * self.diameter)
        self.radius = float(np.linalg.norm(self.points[:, :3], axis=1).max())


class Frame:
    """A depth image, and the mask of its pixels that may show a part."""

    def __init__(self, path: Path) -> None:
        arrays = np.load(path)
        self.depth = arrays["depth"]
        self.K = arrays["K"]
        self.instance_counts = dict(arrays["instance_counts"].tolist())
        rows, columns = np.indices(self.depth.shape)
        rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(self.K).T
        self._points = rays * cv2.bilateralFilter(self.depth, 5, 0.003, 2)[..., None]
        # The nearest measurement around each pixel, so that a small misregistration is not taken for free space.
        self._nearest_depth = cv2.erode(self.depth, np.ones((5, 5), np.uint8))
        self.region = arrays["region"] if "region" in arrays else self._find_tabletop_region()

    def _find_tabletop_region(self) -> np.ndarray:
        """Select the pixels above the dominant plane whose foot is near the convex hull of its large components."""
        is_measured = self.depth > 0
        points = self._points[is_measured]
        cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points[:: len(points) // MAX_PLANE_SAMPLES + 1]))
        plane = np.array(cloud.segment_plane(PLANE_TOLERANCE, 3, 500)[0])
        plane *= np.sign(plane[3])  # The camera is above it.
        heights = self._points @ plane[:3] + plane[3]
        is_plane = is_measured & (np.abs(heights) < PLANE_TOLERANCE)
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_plane.astype(np.uint8))
        areas = statistics[1:, cv2.CC_STAT_AREA]
        is_table = np.isin(labels, 1 + np.flatnonzero(areas > 0.1 * areas.max()))
        coordinates = self._points @ np.linalg.svd(plane[None, :3])[2][1:].T
        hull = cv2.convexHull(coordinates[is_table].astype(np.float32), clockwise=False)[:, 0]
        region = is_measured & (heights > PLANE_TOLERANCE)
        for start, edge in zip(hull, np.roll(hull, -1, axis=0) - hull, strict=True):
            region &= (coordinates - start) @ (-edge[1], edge[0]) >= -TABLE_MARGIN * np.linalg.norm(edge)
        return region

    def compute_points(self, part: Part) -> np.ndarray:
        """Return the region's (n, 6) points with normals, at the part's fine resolution."""
        voxel_size = FINE_VOXEL_DIAMETERS * part.diameter
        cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(self._points[self.region]))
        cloud = cloud.voxel_down_sample(voxel_size)
        if len(cloud.points) < MIN_POINT_COUNT:
            return np.empty((0, 6))
        cloud.estimate_normals(o3d.geometry.KDTreeSearchParamKNN(25))
        cloud.orient_normals_towards_camera_location()
        return np.hstack([cloud.points, cloud.normals])

    def measure_gaps(self, part: Part, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the part's front-facing points in the image, their flat pixel indices, and measured minus own z."""
        points = transform_points(pose, part.points)
        points = points[(np.einsum("ij,ij->i", points[:, :3], points[:, 3:]) < 0) & (points[:, 2] > 0)]
        pixels = np.rint(points[:, :3] @ self.K[:2].T / points[:, 2:3]).astype(int)
        is_inside = ((pixels >= 0) & (pixels < self.depth.shape[::-1])).all(axis=1)
        points = points[is_inside]
        indices = pixels[is_inside] @ (1, self.depth.shape[1])
        measured = self.depth.ravel()[indices]
        return points, indices, np.where(measured > 0, measured - points[:, 2], np.nan)

    def verify_pose(self, part: Part, pose: np.ndarray, tolerance_diameters: float) -> tuple[float, np.ndarray]:
        """Score a pose by its points on the measured surface less those in free space, and return the former too."""
        points, indices, gaps = self.measure_gaps(part, pose)
        tolerance = max(tolerance_diameters * part.diameter, SENSOR_TOLERANCE * pose[2, 3] ** 2)
        is_in_free_space = self._nearest_depth.ravel()[indices] - points[:, 2] > 2 * tolerance
        is_inlier = (np.abs(gaps) < tolerance) & self.region.ravel()[indices]
        score = (is_inlier.sum() - FREE_SPACE_WEIGHT * is_in_free_space.sum()) / len(part.points)
        return float(score), points[is_inlier]


def crop_points(points: np.ndarray, center: np.ndarray, radius: float) -> np.ndarray:
    return points[np.linalg.norm(points[:, :3] - center, axis=1) < radius]


def suppress_duplicates(poses: list, part: Part, max_count: int) -> list:
    """Return the first `max_count` poses that are not within about 0.1 diameters and 15 degrees of an earlier one."""
    kept_poses = np.empty((0, 4, 4))
    for pose in poses:
        if len(kept_poses) == max_count:
            break
        is_near = np.linalg.norm(kept_poses[:, :3, 3] - pose[:3, 3], axis=1) < 0.1 * part.diameter
        traces = np.einsum("nij,ij->n", kept_poses[is_near, :3, :3], pose[:3, :3])
        if not (traces > 1 + 2 * np.cos(np.radians(15))).any():
            kept_poses = np.concatenate([kept_poses, pose[None]])
    return list(kept_poses)


def select_poses(frame: Frame, part: Part, poses: list, count: int, tolerance_diameters: float) -> list:
    """Return up to `count` poses by descending score, without those whose inliers better ones explain."""
    verified = [
        (*frame.verify_pose(part, pose, tolerance_diameters), pose) for pose in poses if np.isfinite(pose).all()
    ]
    selected = []
    explained_voxels = np.empty(0, np.int64)
    for _, inliers, pose in sorted(verified, key=lambda item: -item[0]):
        voxels = np.floor(inliers[:, :3] / (0.05 * part.diameter)).astype(np.int64) @ (1, 1 << 20, 1 << 40)
        if len(selected) < count and len(voxels) and np.isin(voxels, explained_voxels).mean() < MAX_SHARED_FRACTION:
            selected.append(pose)
            explained_voxels = np.union1d(explained_voxels, voxels)
    return selected


@cache
def train_ppf_detector(part: Part, sampling: float, diameter_units: float) -> cv2.ppf_match_3d.PPF3DDetector:
    # OpenCV clusters poses within `sampling` length units, whatever the part's size, so the unit is a parameter.
    detector = cv2.ppf_match_3d.PPF3DDetector(sampling, sampling)
    scale = np.repeat((diameter_units / part.diameter, 1), 3)
    detector.trainModel(
        (downsample_points(part.dense_points, 0.8 * sampling * part.diameter) * scale).astype(np.float32)
    )
    return detector


def estimate_with_ppf(frame: Frame, part: Part, count: int, settings: dict) -> list:
    """Vote with point-pair features, verify the strongest hypotheses, and refine the best with OpenCV's ICP."""
    points = frame.compute_points(part)
    if not len(points):
        return []
    units_per_meter = settings["diameter_units"] / part.diameter
    voxel_size = settings["sampling"] * part.diameter
    coarse_points = downsample_points(points, voxel_size) * np.repeat((units_per_meter, 1), 3)
    grid_step = max(1 / MAX_PPF_GRID_CELLS, min(0.1, 0.5 * voxel_size / np.ptp(points[:, :3], axis=0).max()))
    detector = train_ppf_detector(part, settings["sampling"], settings["diameter_units"])
    matches = detector.match(coarse_points.astype(np.float32), settings["reference_fraction"], grid_step)
    poses = [np.array(match.pose) for match in matches]
    for pose in poses:
        pose[:3, 3] /= units_per_meter
    poses = suppress_duplicates([pose for pose in poses if np.isfinite(pose).all()], part, 100 + 20 * count)
    poses.sort(key=lambda pose: -frame.verify_pose(part, pose, 2 * INLIER_DIAMETERS)[0])

    icp = cv2.ppf_match_3d.ICP(30, 0.005, 2.5, 2)
    refined_poses = []
    for pose in suppress_duplicates(poses, part, 10 + 4 * count):
        refined_poses.append(pose)
        target = crop_points(points, pose[:3, 3], 1.2 * part.radius)
        for tolerance_diameters in (4 * INLIER_DIAMETERS, INLIER_DIAMETERS):
            source, _, gaps = frame.measure_gaps(part, pose)
            source = source[np.abs(gaps) < tolerance_diameters * part.diameter]
            if min(len(source), len(target)) < MIN_POINT_COUNT:
                break
            pose = icp.registerModelToScene(source.astype(np.float32), target.astype(np.float32))[2] @ pose
        refined_poses.append(pose)
    # An unrefined pose is kept only in case ICP diverges, and the tight tolerance favors the refined one.
    return select_poses(frame, part, refined_poses, count, INLIER_DIAMETERS / 2)


def compute_fpfh(points: np.ndarray, voxel_size: float, radius_voxels: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the downsampled (n, 6) points and their (33, n) features."""
    points = downsample_points(points, voxel_size)
    search = o3d.geometry.KDTreeSearchParamHybrid(radius_voxels * voxel_size, 100)
    return points, np.array(registration.compute_fpfh_feature(make_cloud(points), search).data)


@cache
def compute_part_fpfh(part: Part, sampling: float, radius_voxels: float) -> tuple:
    """Compute features on partial views, as in a scene. Return their points, the features, and the cloud for ICP."""
    fine_cloud = make_cloud(part.points)
    views = []
    for direction in itertools.product((-1, 0, 1), repeat=3):
        if np.count_nonzero(direction) in (1, 3):
            viewpoint = 3 * part.diameter * np.array(direction) / np.linalg.norm(direction)
            visible_points = part.points[fine_cloud.hidden_point_removal(viewpoint, 1000 * part.diameter)[1]]
            visible_points = visible_points[visible_points[:, 3:] @ viewpoint > 0]
            views.append(compute_fpfh(visible_points, sampling * part.diameter, radius_voxels))
    points, features = zip(*views, strict=True)
    return make_cloud(np.vstack(points)), make_feature(np.hstack(features)), fine_cloud


def make_feature(data: np.ndarray) -> registration.Feature:
    feature = registration.Feature()
    feature.data = data
    return feature


def estimate_with_fpfh(frame: Frame, part: Part, count: int, settings: dict) -> list:
    """Register part-sized patches of the scene to the part by FPFH and RANSAC, then by robust point-to-plane ICP."""
    points = frame.compute_points(part)
    if not len(points):
        return []
    voxel_size = settings["sampling"] * part.diameter
    coarse_points, features = compute_fpfh(points, voxel_size, settings["radius_voxels"])
    part_cloud, part_feature, fine_part_cloud = compute_part_fpfh(part, settings["sampling"], settings["radius_voxels"])
    matches = np.array(registration.correspondences_from_features(make_feature(features), part_feature))[:, 1]
    checkers = [
        registration.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        registration.CorrespondenceCheckerBasedOnDistance(1.5 * voxel_size),
        registration.CorrespondenceCheckerBasedOnNormal(np.radians(30)),
    ]
    patch_radius = settings["patch_diameters"] * part.diameter
    poses = []
    for center in downsample_points(coarse_points, patch_radius)[:, :3]:
        in_patch = np.linalg.norm(coarse_points[:, :3] - center, axis=1) < patch_radius
        if in_patch.sum() < MIN_POINT_COUNT:
            continue
        result = registration.registration_ransac_based_on_correspondence(
            make_cloud(coarse_points[in_patch]),
            part_cloud,
            o3d.utility.Vector2iVector(np.column_stack([np.arange(in_patch.sum()), matches[in_patch]])),
            max_correspondence_distance=1.5 * voxel_size,
            checkers=checkers,
            criteria=registration.RANSACConvergenceCriteria(settings["iterations"], 0.999),
        )
        if result.fitness > 0:
            poses.append(np.linalg.inv(result.transformation))
    poses.sort(key=lambda pose: -frame.verify_pose(part, pose, 2 * INLIER_DIAMETERS)[0])

    refined_poses = []
    for pose in suppress_duplicates(poses, part, 10 + 4 * count):
        source = make_cloud(crop_points(points, pose[:3, 3], 1.2 * part.radius))
        part_from_camera = np.linalg.inv(pose)
        for distance in np.multiply((3, 1), INLIER_DIAMETERS * part.diameter):
            estimation = registration.TransformationEstimationPointToPlane(registration.TukeyLoss(distance))
            criteria = registration.ICPConvergenceCriteria(1e-4, 1e-6, 15)
            part_from_camera = registration.registration_icp(
                source, fine_part_cloud, distance, part_from_camera, estimation, criteria
            ).transformation
        refined_poses.append(np.linalg.inv(part_from_camera))
    return select_poses(frame, part, refined_poses, count, INLIER_DIAMETERS / 2)


def main() -> None:
    job_directory = Path(sys.argv[1])
    method = sys.argv[2]
    o3d.utility.set_verbosity_level(o3d.utility.VerbosityLevel.Error)
    o3d.utility.random.seed(0)
    parts = {int(path.stem.removeprefix("part_")): Part(path) for path in job_directory.glob("part_*.npz")}
    frames = [Frame(job_directory / f"frame_{index}.npz") for index in sys.argv[4:]]
    estimate_poses = {"opencv": estimate_with_ppf, "open3d": estimate_with_fpfh}[method]
    results = []
    for settings in json.loads(sys.argv[3]):
        frame_results = []
        for frame in frames:
            for part_id in frame.instance_counts:  # Preparing a part is not timed.
                if method == "opencv":
                    train_ppf_detector(parts[part_id], settings["sampling"], settings["diameter_units"])
                else:
                    compute_part_fpfh(parts[part_id], settings["sampling"], settings["radius_voxels"])
            start_times = np.array([time.process_time(), time.perf_counter()])
            poses = {
                part_id: [pose.tolist() for pose in estimate_poses(frame, parts[part_id], count, settings)]
                for part_id, count in frame.instance_counts.items()
            }
            seconds = np.array([time.process_time(), time.perf_counter()]) - start_times
            frame_results.append({"poses": poses, "seconds": seconds.tolist()})
        results.append(frame_results)
    (job_directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
