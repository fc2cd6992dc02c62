"""Our engine beside llama.cpp, vLLM, transformers and any server: `python -m benchmarks.peers --help`."""
