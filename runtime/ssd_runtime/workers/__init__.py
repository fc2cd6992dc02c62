"""Worker processes and the messages that reach them."""
