"""Tokens, features, results and models, in files for other tools."""
