"""Tables and figures, from saved records alone."""
