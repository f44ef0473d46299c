"""Asks an OpenAI-compatible API: a few requests at a time, and again after a failure."""

import contextlib
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from ckpteval.core.errors import UserError, abridged
from ckpteval.core.replies import Replies
from ckpteval.tasks.judge import Judge

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LONGEST_RATE_LIMIT = 600.0  # seconds without a reply, after which the work is left for later
_ABOUT_THE_PROMPT = (400, 413, 422)
_MOST_REFUSED_AT_FIRST = 10  # with no reply ever, the fault is in the settings
_PASSING = (408, 409, 425, 429)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Unavailable(UserError):
    """The judge cannot be used for now. No result has failed, and the work stays pending."""


class Outage(Unavailable):
    """The API has not answered a request in all its tries. It may yet answer others."""


class _Refused(Exception):
    """The API will not take this prompt, as for its length or its content."""


class _NoReply(Exception):
    def __init__(self, problem: str, retry_after: float | None = None) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class RemoteJudge:
    def __init__(self, judge: Judge, replies: Replies, stopped: threading.Event) -> None:
        """Once `stopped` is set, only the requests that are under way are finished."""
        assert judge.url
        self._judge, self.replies, self._stopped = judge, replies, stopped
        url = urlsplit(judge.url)
        self._url = url._replace(path=f"{url.path}/chat/completions").geturl()
        self._key = os.environ.get(judge.key_env or "", "").strip()
        self._sessions = threading.local()
        self._pool = ThreadPoolExecutor(judge.parallel)
        self._not_before, self._last_reply = 0.0, -math.inf
        self._is_down = False

    def ask(self, prompts: list[str]) -> dict[str, str]:
        """Store each reply as it arrives. Return the reason for each prompt that is refused."""
        if self._judge.key_env and not (self._key.isascii() and self._key.isprintable()):
            raise Unavailable(f"the variable {self._judge.key_env} holds more than a key")
        if self._judge.key_env and not self._key:
            raise Unavailable(
                f"the variable {self._judge.key_env}, which is to hold the judge's key, is not set",
                "export it where you start the command",
            )
        errors: list[BaseException] = []
        refused: dict[str, str] = {}

        def ask_one(prompt: str) -> None:
            try:
                if (reply := self._patiently(prompt, errors)) is not None:
                    self.replies.add({prompt: reply})
            except _Refused as refusal:
                refused[prompt] = str(refusal)
                if len(refused) >= _MOST_REFUSED_AT_FIRST and not self.replies:
                    remedy = "check the judge's `model`, `options` and `max_tokens`"
                    errors.append(UserError(self._says(str(refusal)), remedy))
            except BaseException as error:
                errors.append(error)

        list(self._pool.map(ask_one, prompts))
        if self._stopped.is_set():
            raise Unavailable("the command has ended")
        if errors:
            self._is_down = isinstance(errors[0], Outage)
            raise errors[0]
        return refused

    def _patiently(self, prompt: str, errors: list[BaseException]) -> str | None:
        """Return the reply, or None if another request's error or a stop has made it needless."""
        since, failures, ready = time.monotonic(), 0, 0.0
        while not errors and not self._stopped.is_set():
            if (pause := max(ready, self._not_before) - time.monotonic()) > 0:
                self._stopped.wait(min(pause, 0.25))
                continue
            try:
                reply = self._send(prompt)
            except _NoReply as problem:
                now = time.monotonic()
                if self._last_reply > since:  # the API is at work, so the count starts again
                    since, failures = self._last_reply, 0
                if problem.retry_after:
                    # The limit is the API's, so every request waits for it.
                    self._not_before = max(self._not_before, now + problem.retry_after)
                    if now + problem.retry_after - since > _LONGEST_RATE_LIMIT:
                        wait = f"it asks for a pause of {problem.retry_after:g} s"
                        raise Unavailable(self._says(f"{problem}; {wait}")) from None
                    continue
                if failures >= self._judge.retries or self._is_down:
                    raise Outage(self._says(str(problem))) from None
                ready, failures = (
                    now + min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**failures),
                    failures + 1,
                )
            else:
                self._last_reply, self._is_down = time.monotonic(), False
                return reply
        return None

    def _send(self, prompt: str) -> str:
        try:
            response = self._session().post(
                self._url,
                json=self._body(prompt),
                timeout=self._judge.timeout,
                allow_redirects=False,
            )
        except requests.Timeout:
            raise _NoReply(f"did not answer within {self._judge.timeout:g} s") from None
        except requests.RequestException as error:
            raise _NoReply(f"cannot be reached: {self._quoted(str(_cause(error)))}") from None
        status, said = response.status_code, self._quoted(response.text)
        problem = f"answered with status {status}: {said}"
        if status in _PASSING or status >= 500:
            raise _NoReply(problem, _seconds_in(response.headers.get("Retry-After", "")))
        if status in _ABOUT_THE_PROMPT:
            raise _Refused(problem)
        if status >= 300:
            raise Unavailable(self._says(problem), "check the judge's `url`, `model` and `key_env`")
        try:
            content = response.json()["choices"][0]["message"].get("content") or ""
            if isinstance(content, list):  # some APIs give the reasoning as a part of its own
                content = "".join(part.get("text", "") for part in content)
            return self._without_key(content + "")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _NoReply(f"sent this in place of a chat completion: {said}") from None

    def _body(self, prompt: str) -> dict[str, Any]:
        judge = self._judge
        turns = {"system": judge.system, "user": prompt}
        body = {
            "model": judge.model,
            "messages": [{"role": r, "content": t} for r, t in turns.items() if t is not None],
            "temperature": 0,
            "max_tokens": judge.max_tokens,
        }
        return {name: value for name, value in (body | judge.options).items() if value is not None}

    def _session(self) -> requests.Session:
        """Each thread has a session of its own, which keeps its connection open."""
        if not hasattr(self._sessions, "own"):
            self._sessions.own = made = requests.Session()
            made.trust_env = urlsplit(self._url).hostname not in _LOOPBACK  # no proxy serves those
            made.auth = self._authorize  # as a plain header, ~/.netrc would replace it
        session: requests.Session = self._sessions.own
        return session

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _says(self, problem: str) -> str:
        return f"the judge {self._judge} {problem}"

    def _quoted(self, text: str) -> str:
        return abridged(" ".join(self._without_key(text).split()), 400)

    def _without_key(self, text: str) -> str:
        """An API may quote the key. One too short to be a secret would match ordinary text."""
        return text.replace(self._key, "[key]") if len(self._key) >= 6 else text


def _cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _seconds_in(retry_after: str) -> float | None:
    """Read a Retry-After header, which is a number of seconds or a date."""
    with contextlib.suppress(ValueError):
        return float(retry_after) if float(retry_after) > 0 else None
    with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(retry_after)
    return None
