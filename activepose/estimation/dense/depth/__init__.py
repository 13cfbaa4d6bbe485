"""The use of measured depth: pose search, comparison with a pose, and checks of the depth image."""
