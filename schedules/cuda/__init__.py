"""Families for NVIDIA GPUs."""
