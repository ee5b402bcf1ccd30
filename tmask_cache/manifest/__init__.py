"""Labelled clips: importers, camera poses and frame sampling."""
