"""Task types. The controller prepares a task's examples; a worker evaluates them."""

from ckpteval.tasks.arithmetic import Arithmetic
from ckpteval.tasks.base import Task
from ckpteval.tasks.classification import Classification
from ckpteval.tasks.command import CommandTask
from ckpteval.tasks.completion import Completion
from ckpteval.tasks.composite import Composite
from ckpteval.tasks.generation import Generation
from ckpteval.tasks.harness.task import HarnessTask
from ckpteval.tasks.logged import Logged
from ckpteval.tasks.multiple_choice import MultipleChoice
from ckpteval.tasks.perplexity import Perplexity
from ckpteval.tasks.python import PythonTask
from ckpteval.tasks.retrieval import Retrieval
from ckpteval.tasks.zero_shot import ZeroShot

TASK_TYPES: dict[str, type[Task]] = {
    "perplexity": Perplexity,
    "completion": Completion,
    "multiple_choice": MultipleChoice,
    "generation": Generation,
    "classification": Classification,
    "arithmetic": Arithmetic,
    "zero_shot": ZeroShot,
    "retrieval": Retrieval,
    "lm_eval": HarnessTask,
    "logged": Logged,
    "python": PythonTask,
    "command": CommandTask,
    "composite": Composite,
}
