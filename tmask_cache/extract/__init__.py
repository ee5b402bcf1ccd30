"""Stage one: plan frames, decode them, run the backbone, write the cache."""
