"""Files, devices, memory and progress."""
