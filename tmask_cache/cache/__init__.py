"""The token cache. It knows videos and frames, never labels or splits."""
