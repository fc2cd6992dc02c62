"""An OpenAI-compatible server as one more contender."""

from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_tune.compare.rounds import PromptBatch
from ssd_tune.measure import RequestTiming, Sample
from ssd_tune.measure.openai_client import RemoteMeasurement, RemoteServer
from ssd_tune.measure.sample import fullest_windows


def run_outside(server: RemoteServer, batch: PromptBatch, tokenizer: Tokenizer | None) -> Sample:
    """Times one batch. A prompt goes to the chat endpoint wherever our engine would apply the template."""
    templated, load = tokenizer is None or tokenizer.has_chat_template, batch.load
    measurement = server.measure(
        [prompt.messages if prompt.chat and templated else prompt.text for prompt in batch.prompts],
        max_tokens=load.max_tokens,
        temperature=load.temperature,
        seed=load.seed,
        concurrency=load.concurrency,
    )
    return as_sample(measurement, load.concurrency)


def as_sample(measurement: RemoteMeasurement, concurrency: int) -> Sample:
    """Converts a server's replies to a `Sample` of the time at full batch, taking streams to be even."""
    streamed = [reply for reply in measurement.replies if reply.decode_seconds > 0]
    windows = fullest_windows([(reply.first_token_time, reply.last_token_time) for reply in streamed])
    tokens = sum(
        reply.decode_tokens / reply.decode_seconds * (end - start)
        for reply in streamed
        for start, end in windows
        if reply.first_token_time <= start and end <= reply.last_token_time
    )
    whole = round(tokens)
    seconds = sum(end - start for start, end in windows) * whole / tokens if whole else 0.0
    requests = tuple(
        RequestTiming(reply.tokens, reply.time_to_first_token, reply.decode_seconds, reply.cached_tokens > 0)
        for reply in measurement.replies
    )
    return Sample(concurrency, requests, measurement.seconds, whole, seconds)
