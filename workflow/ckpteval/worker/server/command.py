"""The command line and the environment that a server is started with."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ckpteval.core.errors import UserError
from ckpteval.core.settings import Resources, ServerSettings
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render_template

HOST = "127.0.0.1"

_VLLM = (
    *("serve", "{{ model }}", "--host", HOST, "--port", "{{ port }}"),
    *("--dtype", "{{ dtype }}"),  # "auto" would lower float32 to 16 bits
    *("--tensor-parallel-size", "{{ gpus }}"),
    *("--max-model-len", "{{ max_length }}"),  # the cache for a model's whole window may not fit
    *("--generation-config", "vllm"),  # or generation_config.json would change the sampling
    *("--gpu-memory-utilization", "0.9"),  # the job's own CUDA context stays on the GPU
)
_NO_NETWORK = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,  # without it, vLLM finds its address by a socket to a public DNS server
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
}
_SERVER_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY")  # a server that has one would refuse the job
_OUR_PYTHON = ("PYTHONPATH", "PYTHONHOME")


@dataclass(frozen=True)
class ServerCommand:
    settings: ServerSettings
    resources: Resources
    model: Path
    scratch: Path
    dtype: str
    max_length: int
    trust_remote_code: bool = False

    def words(self, port: int) -> list[str]:
        values = {
            "model": self.model,
            "port": port,
            "dtype": self.dtype,
            "gpus": self._gpus(),
            "threads": self.resources.threads,
            "max_length": self.max_length,
            "scratch": self.scratch,
        }
        preset = [*_VLLM, *["--trust-remote-code"] * self.trust_remote_code]
        arguments = self.settings.command[1:] if self.settings.command else preset
        row, words = Row(values, "a server"), (*arguments, *self.settings.args)
        rendered = (render_template(word, row, "model.server") for word in words)
        return [self._program(), *map(os.path.expanduser, rendered)]

    def environment(self) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if k not in _SERVER_KEYS} | _NO_NETWORK
        if self.settings.executable is None:
            return variables
        # The executable has an environment of its own, whose tools (such as ninja) it calls.
        path = os.pathsep.join([os.path.dirname(self._program()), variables.get("PATH", "")])
        return {k: v for k, v in variables.items() if k not in _OUR_PYTHON} | {"PATH": path}

    def _program(self) -> str:
        settings = self.settings
        named = settings.command[0] if settings.command else settings.executable or "vllm"
        path = os.path.expanduser(named)
        if found := shutil.which(path) or shutil.which(os.path.abspath(path)):
            return os.path.abspath(found)
        if os.path.isfile(path):
            raise UserError(f"model.server: {named} may not be executed", f"run chmod +x {named}")
        remedy = "name it by its path" if settings.command else "set `executable` to its path"
        raise UserError(
            f'model.server: "{named}" is neither on the job\'s PATH nor a file',
            f"install it where the job runs, and {remedy}",
        )

    def _gpus(self) -> int:
        """`gres` replaces `gpu`, and then only the job's environment tells the number."""
        if self.resources.gres:
            return os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
        return max(1, self.resources.gpu)
