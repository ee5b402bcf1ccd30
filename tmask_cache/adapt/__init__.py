"""Teaching a run a new camera, from synchronised footage without labels."""
