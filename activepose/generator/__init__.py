"""Render a scene into a dataset, in this process or on Ray workers."""
