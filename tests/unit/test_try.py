"""`ckpteval try`, and the chat prompts that `check` shows."""

import json
import re

import pytest

from ckpteval.config.project import Project
from ckpteval.control import commands, trial
from ckpteval.core.console import console
from ckpteval.core.errors import UserError
from ckpteval.core.trial import TrialRequest
from ckpteval.worker.trial import answer
from support.inprocess import CONFIG, evaluate
from support.judge_server import JudgeServer, reply
from support.models import SENTENCES, save_model, tiny_tokenizer
from support.project import probe_task, snapshot

ROWS = [{"q": text[:12], "a": text[12:20].strip(), "options": ["x", "y"]} for text in SENTENCES]
ASK = {"data": "rows.jsonl", "prompt": "{{ q }}"}
SAMPLED = {"target": "{{ a }}", "max_new_tokens": 4, "temperature": 1.0, "chat": True, "stop": []}


@pytest.fixture
def printed(project, monkeypatch, capsys):
    """Runs a command's function, with the worker in this process."""
    save_model("runs/a/checkpoint-1")
    project.write_rows("rows.jsonl", ROWS)

    def as_sent(request):
        return answer(TrialRequest.model_validate_json(request.to_json()))

    def run(command, *arguments):
        console.cache_clear()
        capsys.readouterr()
        command(Project.load(CONFIG), *arguments)
        return capsys.readouterr().out

    monkeypatch.setattr(trial, "_call", as_sent)
    return run


def rendered(question):
    turns = [{"role": "user", "content": question}]
    text = tiny_tokenizer().apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return "\n".join(f"    | {line}" for line in text.split("\n"))


def test_the_rows_are_those_of_a_real_run_and_nothing_is_stored(project, printed):
    quiz = {"type": "multiple_choice", "choices": "options"}
    project.write_rows("quiz.jsonl", [row | {"gold": 1} for row in ROWS])
    quiz |= ASK | {"data": "quiz.jsonl", "answer": "gold", "fewshot": {"count": 1}}
    project.configure(tasks={"say": {"type": "generation"} | ASK | SAMPLED, "quiz": quiz})
    before = snapshot(project.root)
    said, chosen = (printed(trial.try_task, "a@1", task, 2) for task in ("say", "quiz"))
    assert snapshot(project.root) == before
    evaluate()
    assert said.count("Row ") == 2 and all(rendered(row["q"]) in said for row in ROWS[:2])
    for sample in project.samples("a", 1, "say")[:2]:
        assert f"output: {json.dumps(sample['output'], ensure_ascii=False)}" in said
    shown = map(json.loads, re.findall(r"logprobs: (.*)", chosen))
    for logprobs, sample in zip(shown, project.samples("a", 1, "quiz")[:2], strict=True):
        assert logprobs == pytest.approx(sample["logprobs"], rel=1e-3)


def test_a_judge_is_not_called_and_choices_are_named(project, printed):
    project.write_rows("rows.jsonl", [row | {"gold": 1, "label": "kept"} for row in ROWS])
    quiz = {"type": "multiple_choice", "choices": "options", "answer": "gold", "keep": ["label"]}
    with JudgeServer(lambda prompt: reply("1")) as server:
        judge = {"url": server.url, "model": "grader", "prompt": "Grade {{ q }}: {{ output }}"}
        say = {"type": "generation", "max_new_tokens": 2, "judge": judge}
        project.configure(tasks={"say": ASK | say, "quiz": ASK | quiz})
        said, chosen = (printed(trial.try_task, "a@1", task, 1) for task in ("say", "quiz"))
    output = json.loads(re.search("output: (.*)", said)[1])
    prompt = json.loads(re.search("the judge would get: (.*)", said)[1])
    assert prompt == f"Grade {ROWS[0]['q']}: {output}" and not server.calls
    assert "calls no judge, so grader at" in said and "prediction" not in said
    assert 'answer: "y"' in chosen and 'label: "kept"' in chosen


def test_check_shows_the_prompt_in_its_chat_template(project, printed):
    project.configure(tasks={"say": {"type": "generation"} | ASK | SAMPLED})
    assert f"chat template of a@1:\n{rendered(ROWS[0]['q'])}" in printed(commands.check)
    project.write("runs/a/checkpoint-1/chat_template.jinja", "{{ raise_exception('no users') }}")
    assert "the chat template refuses the messages: no users" in printed(commands.check)


@pytest.mark.parametrize(
    ("label", "task", "message"),
    [
        ("a@2", "t", "a has no step 2"),
        ("a@1", "tt", 'did you mean "t"'),
        ("a@1", "both", "computed from other tasks\n  try one of them: t"),
        ("a@1", "t", "t failed on a@1: .*ZeroDivisionError"),
    ],
)
def test_a_mistake_is_explained(project, printed, label, task, message):
    project.write("hook-1.py", "1 / 0")
    both = {"type": "composite", "of": ["t/value"]}
    project.configure(tasks={"t": probe_task() | {"higher_is_better": True}, "both": both})
    with pytest.raises(UserError, match=message):
        printed(trial.try_task, label, task, 4)


def test_the_command_shows_what_users_code_prints(project):
    project.save(1, 2.5)
    project.write("hook-1.py", "print('{} from my code', end='')")
    project.configure()
    said = project.command("ckpteval", "try", "a@latest", "--task", "probe").stdout
    assert "{} from my code" in said and "value: 2.5" in said
    assert not project.output.exists()
