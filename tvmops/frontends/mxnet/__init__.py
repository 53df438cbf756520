"""MXNet 1.9, 2.0 and the smolix fork."""

import numpy as np

# MXNet's releases import `np.bool`, which NumPy lacks from 1.24 until 2.0.
vars(np).setdefault("bool", bool)
