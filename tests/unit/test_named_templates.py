"""The templates in additional_chat_templates/, of which transformers picks one by the input."""

import shutil

import pytest

from support.inprocess import evaluate, open_session
from support.models import save_model, tiny_tokenizer

RENDER = """
def f(ctx):
    text = ctx.tokenizer.apply_chat_template([{"role": "user"}], tools=[{}], tokenize=False)
    return {"n": int(text)}
"""


def save_tokenizer(folder, tool_use):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {"default": "0", "tool_use": tool_use}
    tokenizer.save_pretrained(folder)


def configure(project):
    project.write("render.py", RENDER)
    project.configure(tasks={"t": {"type": "python", "function": "render.py:f"}})


@pytest.mark.parametrize("folder", ["runs/a", "runs/a/checkpoint-1"])
def test_a_changed_template_outdates_the_result(project, folder):
    configure(project)
    save_model("runs/a/checkpoint-1", tokenizer=False)
    save_tokenizer(folder, "1")
    evaluate()
    assert project.values("t", "n") == {1: 1}
    project.write(f"{folder}/additional_chat_templates/tool_use.jinja", "22")
    evaluate()
    assert project.values("t", "n") == {1: 22}


@pytest.mark.parametrize("folder", ["runs/a", "runs/a/checkpoint-1"])
def test_the_templates_are_held(project, folder):
    configure(project)
    save_model("runs/a/checkpoint-1", tokenizer=False)
    save_tokenizer(folder, "1")
    open_session().close()
    shutil.rmtree("runs")
    evaluate()
    assert project.values("t", "n") == {1: 1}
    assert project.held() == []
