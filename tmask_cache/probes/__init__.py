"""The heads: tensors in, logits out."""
