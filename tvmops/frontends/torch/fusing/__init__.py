"""Fusion in the graphs of torch.compile, between AOTAutograd and Inductor."""
