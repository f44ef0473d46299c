"""Sends token ids to a server's /v1/completions, many requests at a time.

Replies are streamed, and stop texts are looked for here. Servers differ in how many stop texts they
take and in whether they cut them off, and none tells whether a stop text or the model ended a text.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import requests

from ckpteval.core.errors import abridged
from ckpteval.core.settings import ServerSettings
from ckpteval.tasks.requests import Decoding
from ckpteval.worker.server.command import HOST
from ckpteval.worker.server.process import ServerProcess

_POLL = 0.5
_SECONDS_TO_ANSWER_A_PROBE = 5.0
_SECONDS_TO_EXIT = 1.0

# Every setting is sent, because each server has defaults of its own for those that are left out.
_NEUTRAL = {
    "n": 1,
    "stop": [],
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "stream": True,
    "stream_options": {"include_usage": True},
}
# Reading an event for every token of hundreds of requests would hold the server up.
_FOR_VLLM = {"return_token_ids": True, "stream_interval": 8}
_FOR_LLAMA_CPP = {"repeat_penalty": 1.0, "samplers": ["top_k", "temperature", "top_p"]}


@dataclass(frozen=True)
class Ask:
    tokens: list[int]
    decoding: Decoding
    seed: int


@dataclass
class Completion:
    """What the server has written so far."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    """Empty if the server does not send them."""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    examined: int = 0
    """How many of the tokens are known not to end the text."""


class _BadAnswer(Exception):
    pass


def seed_of(entropy: Sequence[int]) -> int:
    """Mix numbers into a seed. It has 31 bits, since llama.cpp takes 2**32 - 1 for "at random"."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)


class Client:
    def __init__(
        self, process: ServerProcess, settings: ServerSettings, model: str, end_tokens: list[int]
    ) -> None:
        self.process, self._settings, self._end_tokens = process, settings, end_tokens
        self._url, self._model = f"http://{HOST}:{process.port}/v1", model
        self._last_heard = time.monotonic()

    def is_ready(self) -> bool:
        """Ask for the model's name. A server that cannot list its models is sent the folder's."""
        try:
            with _session() as session:
                answer = session.get(f"{self._url}/models", timeout=_SECONDS_TO_ANSWER_A_PROBE)
                health = session.get(
                    f"http://{HOST}:{self.process.port}/health", timeout=_SECONDS_TO_ANSWER_A_PROBE
                )
        except requests.RequestException:
            return False
        with contextlib.suppress(ValueError, LookupError, TypeError):
            self._model = str(answer.json()["data"][0]["id"])
        return requests.codes.service_unavailable not in (answer.status_code, health.status_code)

    def complete(
        self,
        asks: Sequence[Ask],
        has_stop: Callable[[Completion], bool] = lambda completion: False,
        progress: Callable[[float], None] = lambda share: None,
    ) -> list[Completion]:
        """Get a completion for each. `has_stop` cuts one short."""
        self._last_heard = time.monotonic()
        pool = ThreadPoolExecutor(self._settings.at_a_time)
        try:
            futures = [pool.submit(self._complete, ask, has_stop) for ask in asks]
            waiting = set(futures)
            while waiting:
                done, waiting = wait(waiting, _POLL, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                progress(1 - len(waiting) / len(futures))
                self.process.require_alive("while it generated")
                if time.monotonic() - self._last_heard > self._settings.timeout:
                    raise self.process.error(
                        f"the server stalled: it sent nothing for {self._settings.timeout:g} s",
                        "if it is only slow, raise model.server.timeout",
                    )
            return [future.result() for future in futures]
        except (_BadAnswer, requests.RequestException) as error:
            self.process.require_alive("while it generated", _SECONDS_TO_EXIT)
            broke = f"broke off a request ({type(error).__name__})"
            problem = error if isinstance(error, _BadAnswer) else broke
            raise self.process.error(f"the server {problem}") from None
        finally:
            # Requests that are under way end with the server, which the caller stops on an error.
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, ask: Ask, has_stop: Callable[[Completion], bool]) -> Completion:
        completion = Completion()
        with (
            _session() as session,
            session.post(f"{self._url}/completions", json=self._body(ask), stream=True) as response,
        ):
            if not response.ok:
                said = abridged(response.text.strip(), 600)
                raise _BadAnswer(f"refused a request with status {response.status_code}: {said}")
            for event in _events(response):
                self._last_heard = time.monotonic()
                _take_in(completion, event)
                if has_stop(completion):
                    return completion  # closing the connection makes the server drop the request
        _require_whole(ask, completion)
        return completion

    def _body(self, ask: Ask) -> dict[str, Any]:
        decoding = ask.decoding
        return {
            "model": self._model,
            "prompt": ask.tokens,
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "top_k": decoding.top_k or -1,
            "seed": ask.seed,
            "stop_token_ids": self._end_tokens,
            **_NEUTRAL,
            **_FOR_VLLM,
            **(_FOR_LLAMA_CPP if self._settings.command else {}),
        }


def _session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # a site's proxy must not be given requests for loopback
    return session


def _events(response: requests.Response) -> Iterator[bytes]:
    """Yield the JSON of each server-sent event, or the whole body if it is not streamed."""
    if "event-stream" not in response.headers.get("Content-Type", ""):
        yield response.content
        return
    for line in response.iter_lines():
        name, _, data = line.partition(b":")
        if name in (b"data", b"error") and data.strip() != b"[DONE]":
            yield data


def _take_in(completion: Completion, event: bytes) -> None:
    try:
        content = json.loads(event)
        completion.usage = dict(content.get("usage") or completion.usage)
        for choice in content["choices"]:
            completion.text += choice["text"]
            completion.tokens += choice.get("token_ids") or ()
            completion.finish_reason = choice.get("finish_reason") or completion.finish_reason
    except (ValueError, LookupError, TypeError, AttributeError):
        said = abridged(event.decode(errors="replace").strip(), 600)
        raise _BadAnswer(f"sent this in place of a completion: {said}") from None


def _require_whole(ask: Ask, completion: Completion) -> None:
    """Catch what a server changes without an error: the prompt, or the length of the text."""
    allowed, reason = ask.decoding.max_new_tokens, completion.finish_reason
    read = completion.usage.get("prompt_tokens", len(ask.tokens))
    written = completion.usage.get("completion_tokens", len(completion.tokens) or None)
    if reason not in ("stop", "length"):
        raise _BadAnswer(f"did not finish a text: its finish_reason is {json.dumps(reason)}")
    if read != len(ask.tokens):
        raise _BadAnswer(f"read {read} tokens of a prompt that has {len(ask.tokens)}")
    if written is not None and written > allowed:
        raise _BadAnswer(f"ignores max_tokens: it wrote {written} tokens, not {allowed}")
    if written is not None and written < allowed and reason == "length":
        raise _BadAnswer(
            f"cut a text off after {written} of {allowed} tokens\n  give each of its requests a "
            f"window of at least {read + allowed} tokens, as {{{{ max_length }}}} does"
        )
