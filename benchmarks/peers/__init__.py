"""Our engine beside llama.cpp, vLLM and transformers: `python -m benchmarks.peers --help`."""
