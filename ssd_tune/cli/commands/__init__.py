"""One module for each command, and its line in `--help`.

A module holds a frozen dataclass `Settings` and `run(settings, terminal) -> int`, the exit status. It
imports torch, Optuna and other slow libraries inside `run`, because `--help` imports the module.
"""

COMMANDS = {
    "search": "Find the fastest way to decode a model here, and freeze it in a file",
    "plan": "Predict what fits, its speed, and the machines that a load needs; needs no weights",
    "generate": "Stream an answer from a tuned config",
    "bench": "Measure a tuned config beside AR, SD, SSD and any OpenAI-compatible server",
    "race": "Show AR, SD and SSD side by side on one prompt",
    "serve": "Run an OpenAI-compatible server",
    "verify": "Check that a tuned config still holds on this machine",
    "diff": "Show what differs between two tuned configs",
    "bringup": "Check that this machine is healthy, and predict how fast it decodes",
    "report": "Rebuild the HTML report of a search",
    "selftest": "Test the GPU kernels, graphs and decoding modes on this machine",
}

TORCHRUN_COMMANDS = ("search", "generate", "bench", "race", "serve", "verify", "selftest")
"""Under torchrun these run on rank 0 alone, and the other processes become ranks of its engines."""
