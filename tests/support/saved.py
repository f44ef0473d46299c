"""`ckpteval save` in the test's own process, and plain transformers' view of what it wrote."""

from pathlib import Path
from unittest import mock

import pytest
import transformers

from ckpteval.config.project import Project
from ckpteval.control import saving
from ckpteval.worker.save import answer
from support.inprocess import CONFIG
from support.models import reference_loss


def save(label, folder, dtype=None):
    with mock.patch.object(saving, "_write", answer):
        return saving.save(Project.load(CONFIG), label, Path(folder), dtype)


def loss_of(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return pytest.approx(reference_loss(model, tokenizer), rel=2e-5)
