"""transformers' `generate`, plain or assisted. It takes one prompt at a time."""

from itertools import chain
from typing import Any

from benchmarks.peers.workers.protocol import Generate, Trace, answer_requests


class _Streamer:
    """Gets the prompt first, and then each step's tokens."""

    def __init__(self) -> None:
        self.trace, self._seen_prompt = Trace(), False

    def put(self, step: Any) -> None:
        if self._seen_prompt:
            self.trace.mark(step.numel())
        self._seen_prompt = True

    def end(self) -> None:
        """`generate` calls this last."""


def _load_model(folder: str, dtype: str) -> Any:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()  # mapped weights could be evicted while the process is paused
    return model


def load(settings: dict[str, Any]) -> tuple[Generate, str]:
    import torch
    import transformers

    torch.set_num_threads(settings["threads"])
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(settings["target"])
    model, assistant = _load_model(settings["target"], settings["dtype"]), None
    if settings["draft"]:
        assistant = _load_model(settings["draft"], settings["dtype"])
        assistant.generation_config.update(
            num_assistant_tokens=settings["draft_length"],
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=settings["min_confidence"],
        )

    def generate(prompts: list[list[int]], max_tokens: int) -> list[Trace]:
        (prompt,), streamer = prompts, _Streamer()
        ids = torch.tensor([prompt])
        with torch.inference_mode():
            (text,) = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_tokens,
                do_sample=False,
                repetition_penalty=1.0,
                assistant_model=assistant,
                streamer=streamer,
            )
        streamer.trace.text = tokenizer.decode(text[len(prompt) :], skip_special_tokens=True)
        return [streamer.trace]

    return generate, f"transformers {transformers.__version__} on torch {torch.__version__}"


if __name__ == "__main__":
    answer_requests(load)
