"""transformers' `generate`, plain or assisted. A batch is padded on the left."""

from itertools import chain
from typing import Any

from benchmarks.peers.workers.protocol import Generate, Trace, answer_requests


class _Streamer:
    """Gets the prompts first, and then each step's tokens. Padding after a row's end is not counted."""

    def __init__(self, rows: int, ends: set[int], max_tokens: int) -> None:
        self.traces = [Trace() for _ in range(rows)]
        self.tokens: list[list[int]] = [[] for _ in range(rows)]
        self._ends, self._max_tokens, self._seen_prompts = ends, max_tokens, False

    def put(self, step: Any) -> None:
        if self._seen_prompts:
            rows = step.reshape(len(self.traces), -1).tolist()
            for trace, kept, new in zip(self.traces, self.tokens, rows, strict=True):
                before = len(kept)
                for token in new:
                    if len(kept) < self._max_tokens and self._ends.isdisjoint(kept[-1:]):
                        kept.append(token)
                trace.mark(len(kept) - before)
        self._seen_prompts = True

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
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()

    def generate(prompts: list[list[int]], max_tokens: int) -> list[Trace]:
        width = max(map(len, prompts))
        streamer = _Streamer(len(prompts), set(ends), max_tokens)
        with torch.inference_mode():
            model.generate(
                torch.tensor([[ends[0]] * (width - len(prompt)) + prompt for prompt in prompts]),
                attention_mask=torch.tensor(
                    [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
                ),
                max_new_tokens=max_tokens,
                do_sample=False,
                repetition_penalty=1.0,
                pad_token_id=ends[0],
                assistant_model=assistant,
                streamer=streamer,
            )
        for trace, tokens in zip(streamer.traces, streamer.tokens, strict=True):
            trace.text = tokenizer.decode(tokens, skip_special_tokens=True)
        return streamer.traces

    return generate, f"transformers {transformers.__version__} on torch {torch.__version__}"


if __name__ == "__main__":
    answer_requests(load)
