"""Worker processes, the messages that reach them, and daemon threads."""
