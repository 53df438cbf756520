"""What a calling process needs: the dispatcher, the kernel cache and the native glue."""
