"""Staging, writing, verifying and publishing files."""
