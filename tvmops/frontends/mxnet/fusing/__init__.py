"""Fusion in the graph of a hybridized block."""
