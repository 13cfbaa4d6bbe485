"""Tracking of moving parts from frame to frame, with the stages of the dense method."""
