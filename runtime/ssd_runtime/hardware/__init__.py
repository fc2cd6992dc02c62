"""What this machine has, and how a placement maps onto it. Nothing here imports torch."""
