"""Tries a server with a few short requests, since servers ignore settings without an error.

No check rests on one pair of texts. In half precision two tokens often tie, and on a GPU the same
request may round differently, so a sound server can fail any single comparison.
"""

from functools import partial

from ckpteval.tasks.requests import Decoding
from ckpteval.worker.server.client import Ask, Client

_TOKENS = 6
_HOT = 2.0  # the highest temperature that OpenAI's interface allows
_TRIES, _MOST_SEEDS = 4, 32


def require_honoured(client: Client, decoding: Decoding, prompt: list[int]) -> None:
    """Check the settings that `decoding` uses. The client itself checks the lengths."""

    def write(seed: int, temperature: float, top_k: int | None = None, top_p: float = 1) -> str:
        # One request at a time, because the others in a batch may change the rounding.
        settings = Decoding(_TOKENS, temperature=temperature, top_p=top_p, top_k=top_k)
        return client.complete([Ask(prompt, settings, seed)])[0].text

    def require(is_honoured: bool, problem: str) -> None:
        if not is_honoured:
            remedy = "use a server that honours it, or leave `model.server` out"
            raise client.process.error(f"the server ignores {problem}", remedy)

    greedy = {write(seed, 0) for seed in range(_TRIES + 1)}
    require(len(greedy) <= 2, "`temperature`: at 0, its texts vary")
    if not decoding.temperature:
        return
    hot, sampled = partial(write, temperature=_HOT), dict[str, int]()
    for seed in range(_MOST_SEEDS):
        if len(sampled) < _TRIES and (text := hot(seed)) not in greedy:
            sampled.setdefault(text, seed)
    require(bool(sampled), f"`temperature`: at {_HOT:g}, it still writes the greedy text")
    require(any(hot(seed) == text for text, seed in sampled.items()), "`seed`: its texts vary")
    others = (hot(seed) not in sampled for seed in range(_MOST_SEEDS))
    require(len(sampled) > 1 or any(others), "`seed`: its texts never vary")
    if decoding.top_k:
        require(any(hot(seed, top_k=1) != text for text, seed in sampled.items()), "`top_k`")
    if decoding.top_p < 1:
        require(any(hot(seed, top_p=1e-6) != text for text, seed in sampled.items()), "`top_p`")
