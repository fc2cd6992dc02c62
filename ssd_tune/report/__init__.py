"""The two reports, each one self-contained HTML file: `search` and `bringup`."""
