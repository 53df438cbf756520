"""The search for fast kernels, and the measurements that it rests on."""
