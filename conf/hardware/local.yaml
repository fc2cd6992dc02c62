# This machine, as it is now.
probe: true
