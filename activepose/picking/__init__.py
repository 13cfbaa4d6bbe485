"""Pick planning: from pose estimates and depth images to a ranked list of collision-free grasps."""
