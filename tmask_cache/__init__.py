"""Cache a frozen image model's video tokens once, then train T-Mask probes across camera views."""
