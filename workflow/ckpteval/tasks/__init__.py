"""Task types. The controller prepares a task's examples; a worker evaluates them."""

from ckpteval.tasks.base import Task
from ckpteval.tasks.completion import Completion
from ckpteval.tasks.generation import Generation
from ckpteval.tasks.multiple_choice import MultipleChoice
from ckpteval.tasks.perplexity import Perplexity
from ckpteval.tasks.python import PythonTask

TASK_TYPES: dict[str, type[Task]] = {
    "perplexity": Perplexity,
    "completion": Completion,
    "multiple_choice": MultipleChoice,
    "generation": Generation,
    "python": PythonTask,
}
