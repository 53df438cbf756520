"""Attention on the tensor cores, with the scores in registers."""
