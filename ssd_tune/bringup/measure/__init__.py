"""Times devices and links. Each runs in a worker process, so one that fails or hangs costs only itself."""
