"""Answers requests for generation with a server, by the same rules as the engine."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpteval.core.errors import InputsChanged, Unsuited, UserError
from ckpteval.core.files import changed_files
from ckpteval.core.settings import ServerSettings
from ckpteval.tasks.requests import Decoding, Generated, Prompt
from ckpteval.worker import engines
from ckpteval.worker.engine.language import room_for_prompts
from ckpteval.worker.engine.model import window_of
from ckpteval.worker.engine.plain import Progress
from ckpteval.worker.engine.sampling import Sampler
from ckpteval.worker.models.base import Loader
from ckpteval.worker.server.checks import require_honoured
from ckpteval.worker.server.client import Ask, Client, Completion, seed_of
from ckpteval.worker.server.command import ServerCommand
from ckpteval.worker.server.folder import write_folder
from ckpteval.worker.server.process import ServerProcess

_SHORTEST_WINDOW = 2048
_TOKENS_OF_A_PROBE = 8
_ROUNDS_IN_A_BATCH = 4


class ServerBackend:
    """It starts the server when it is first asked, and again after `stop`."""

    def __init__(
        self,
        loader: Loader,
        settings: ServerSettings,
        dtype: str,
        progress: Progress,
        free_device: Callable[[], None],
    ) -> None:
        self._loader, self._settings, self._dtype = loader, settings, dtype
        self._progress, self._free_device = progress, free_device
        self._encoder = engines.encoding(loader)[0]
        self._tokenizer = self._encoder.tokenizer
        self._client: Client | None = None
        self._start_error: UserError | None = None
        self._length_needed = self._length_served = 0
        self._checked: set[tuple[bool, bool, bool]] = set()

    def batch_size(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> int:
        self._fitted(prompts, decoding, max_length)  # so that one start serves all the batches
        return _ROUNDS_IN_A_BATCH * self._settings.at_a_time

    def generate(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> list[Generated]:
        fitted = self._fitted(prompts, decoding, max_length)
        asks = [
            Ask(tokens, decoding, seed_of(decoding.seed_for(row)))
            for row, (tokens, _) in enumerate(fitted)
        ]
        try:
            client = self._running()
            used = bool(decoding.temperature), bool(decoding.top_k), decoding.top_p < 1
            if used not in self._checked:
                require_honoured(client, decoding, asks[0].tokens[:_TOKENS_OF_A_PROBE])
                self._checked.add(used)
            rules = Sampler(self._tokenizer, decoding, self._end_tokens)
            written = client.complete(asks, lambda c: self._has_stop(rules, c), self._progress)
        except BaseException:
            self.stop()
            raise
        pairs = zip(written, fitted, strict=True)
        return [self._generated(rules, each, truncated) for each, (_, truncated) in pairs]

    def stop(self) -> None:
        if self._client:
            client, self._client = self._client, None
            client.process.stop()

    def _fitted(
        self, prompts: Sequence[Prompt], decoding: Decoding, max_length: int | None
    ) -> list[tuple[list[int], bool]]:
        """Return each prompt's tokens, and whether it was cut to fit the window."""
        self._encoder.require_open_thinking(prompts, decoding.thinking)
        room = room_for_prompts(window_of(self._config, self._tokenizer, max_length), decoding)
        whole = self._encoder.prompts(prompts)
        longest = min(room, max(map(len, whole))) + decoding.max_new_tokens
        self._length_needed = max(self._length_needed, longest)
        return [(tokens[-room:].tolist(), len(tokens) > room) for tokens in whole]

    def _has_stop(self, rules: Sampler, completion: Completion) -> bool:
        """An event may bring several tokens. Those after a stop text are dropped."""
        if not (tokens := completion.tokens):
            return rules.decoding.stop_in(completion.text) is not None
        for length in range(completion.examined + 1, len(tokens) + 1):
            if rules.ends_in_stop(tokens[:length]):
                del tokens[length:]
                return True
        completion.examined = len(tokens)
        return False

    def _generated(self, rules: Sampler, completion: Completion, truncated: bool) -> Generated:
        """Go by the server's tokens if it sends them, so that the text is the engine's."""
        decoding = rules.decoding
        if completion.tokens:
            return rules.generated_from(completion.tokens, truncated=truncated)
        if decoding.thinking and self._is_special(decoding.thinking):
            raise UserError(
                f"the server leaves {decoding.thinking} out of its text, as a special token, and "
                "it does not send token ids",
                "use one that honours return_token_ids, as vLLM does, or leave `model.server` out",
            )
        text = completion.text.removeprefix(" " * self._drops_first_space)
        cut = decoding.stop_in(text)
        ended_by = "length" if completion.finish_reason == "length" else "end_token"
        text = text[:cut].partition(self._tokenizer.eos_token or "\0")[0]
        return Generated(text, truncated, ended_by if cut is None else "stop")

    def _is_special(self, text: str) -> bool:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return text.strip() not in self._tokenizer.decode(tokens, skip_special_tokens=True)

    @cached_property
    def _drops_first_space(self) -> bool:
        """SentencePiece decodes a text's first word without its space. Servers keep the space."""
        first, both = (self._tokenizer.encode(t, add_special_tokens=False) for t in ("a", "a b"))
        decode = self._tokenizer.decode
        return bool(decode(both) == f"{decode(first)} {decode(both[len(first) :])}")

    def _running(self) -> Client:
        if self._start_error is not None:
            raise self._start_error
        if self._length_needed > self._length_served:
            self.stop()
        if self._client is None:
            try:
                self._start()
            except UserError as error:  # the checkpoint's other tasks need not wait for it again
                self._start_error = error
                raise
        assert self._client
        return self._client

    def _start(self) -> None:
        loader, settings = self._loader, self._settings
        self._free_device()
        # A little more than is needed, and a power of two, so that other tasks mostly fit too.
        roomy = max(_SHORTEST_WINDOW, 1 << self._length_needed.bit_length())
        window = max(self._length_needed, window_of(self._config, self._tokenizer, None))
        self._length_served = min(roomy, window)
        command = ServerCommand(
            settings,
            loader.runtime.resources,
            self._folder,
            self._scratch,
            self._dtype,
            self._length_served,
            loader.planned.model.trust_remote_code,
        )
        self._client = Client(ServerProcess(command), settings, str(self._folder), self._end_tokens)
        self._client.process.await_ready(self._client.is_ready, settings.start_timeout)
        if changed_files(loader.files.stamps):
            raise InputsChanged("the checkpoint changed while the server loaded it")

    @cached_property
    def _scratch(self) -> Path:
        return self._loader.runtime.scratch_folder()

    @cached_property
    def _folder(self) -> Path:
        self._free_device()
        write_folder(self._loader, self._scratch / "model", self._dtype)
        return self._scratch / "model"

    @cached_property
    def _config(self) -> Any:
        config = self._loader.runtime.transformers.AutoConfig.from_pretrained(
            self._folder, trust_remote_code=self._loader.planned.model.trust_remote_code
        )
        if config.is_encoder_decoder:
            raise Unsuited("a causal model for `model.server`", f"{config.model_type} model")
        return config.get_text_config()

    @cached_property
    def _end_tokens(self) -> list[int]:
        ends = getattr(self._config, "eos_token_id", None)
        with contextlib.suppress(OSError):  # there is no generation_config.json
            saved = self._loader.runtime.transformers.GenerationConfig
            ends = saved.from_pretrained(self._folder).eos_token_id
        listed = [*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id]
        return sorted({token for token in listed if token is not None})
