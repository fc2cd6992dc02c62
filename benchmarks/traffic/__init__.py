"""Checks what a search says about traffic against `vllm bench serve`, over HTTP."""
