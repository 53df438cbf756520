"""Families for CPUs."""
