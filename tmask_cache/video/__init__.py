"""Exact frames from video files and folders of images."""
