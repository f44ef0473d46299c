"""A judge that the job loads itself, once for all its checkpoints."""

from collections.abc import Callable
from functools import cached_property

from ckpteval.core.errors import InputsChanged, Unsuited, UserError
from ckpteval.core.files import changed_files, read_if_present, write_atomically
from ckpteval.core.records import PlannedCheckpoint
from ckpteval.core.replies import Replies
from ckpteval.tasks.judge import Judge
from ckpteval.tasks.requests import Backend, Decoding, Message, Prompt
from ckpteval.worker import engines
from ckpteval.worker.engine.model import window_of
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.runtime import Runtime

_LONGEST_REPLY = 512
_STORED_AT_ONCE = 256  # a kill loses at most this many replies


class LocalJudge:
    def __init__(
        self, judge: Judge, model: PlannedCheckpoint, replies: Replies, runtime: Runtime
    ) -> None:
        self._judge, self.replies = judge, replies
        self._loader = HuggingFaceLoader(model, model.location(), runtime, dict)

    def ask(self, progress: Callable[[float], None], prompts: list[str]) -> dict[str, str]:
        """Store a greedy reply to each prompt. Return a reason for each that is too long."""
        if isinstance(backend := self._backend, str):
            raise UserError(f"the judge {self._judge} {backend}")
        tokenizer = self._loader.tokenizer()
        window = window_of(self._loader.config().get_text_config(), tokenizer, None)
        decoding = Decoding(self._judge.max_tokens or min(_LONGEST_REPLY, window // 4))
        if decoding.max_new_tokens >= window:
            raise UserError(f"judge.max_tokens must be under the judge's window of {window} tokens")
        for start in range(0, len(prompts), _STORED_AT_ONCE):
            progress(start / len(prompts))
            some = prompts[start : start + _STORED_AT_ONCE]
            wrapped = [self._wrapped(each, bool(tokenizer.chat_template)) for each in some]
            pairs = zip(some, backend.generate(wrapped, decoding, None), strict=True)
            # A judge that has not seen the start of its prompt must give no grade.
            self.replies.add({prompt: each.text for prompt, each in pairs if not each.truncated})
        refusal = f"has no room in its window of {window} tokens; lower judge.max_tokens"
        return dict.fromkeys(self.replies.missing(prompts), refusal)

    @cached_property
    def _backend(self) -> Backend | str:
        """The loaded judge, or what is wrong with it."""
        loader, dtype_file = self._loader, self.replies.folder / ".dtype"
        fixed = (read_if_present(dtype_file) or b"").decode() or None
        try:
            model, dtype = loader.model(self._judge.dtype or fixed)
            backend = engines.language(loader, model, lambda share: None, lambda: "judge")
        except Unsuited:
            return "is not a model that writes text"
        except UserError as error:
            return f"cannot be loaded: {error}"
        if changed_files(loader.files.stamps):
            raise InputsChanged(f"the judge {self._judge} changed after the job was planned")
        write_atomically(dtype_file, dtype.encode())
        return backend

    def _wrapped(self, prompt: str, has_template: bool) -> Prompt:
        system = self._judge.system
        if not has_template:
            return f"{system}\n\n{prompt}" if system else prompt
        return (*([Message("system", system)] if system else []), Message("user", prompt))
