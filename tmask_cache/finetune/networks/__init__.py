"""The adapters and fine-tuned networks of the T-Mask paper's Table V, one in each file."""
