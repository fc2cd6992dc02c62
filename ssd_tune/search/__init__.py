"""The search: from models, hardware and a workload to a frozen file."""
