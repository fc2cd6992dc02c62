"""Log-probabilities for the requests that ask, computed on the host so that other steps pay nothing."""

import numpy as np
from numpy.typing import NDArray

from ssd_runtime.outputs import TokenLogprobs


def token_logprobs(logits: NDArray[np.float32], token: int, alternatives: int) -> TokenLogprobs:
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(alternatives, len(logits))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    top = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprobs(token, float(logprobs[token]), tuple(top))
