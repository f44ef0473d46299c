"""Conversations and chat templates for tests. The templates have the habits of real ones."""

from support.models import tiny_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The sky over a city",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name"}},
                "required": ["city"],
            },
        },
    }
]
CALLS = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]

OPEN = "{% if add_generation_prompt %}<bot>{% endif %}"
TEMPLATES = {
    # It trims, shows tools, and keeps the reasoning of only the last turn.
    "reasoning": (
        "{% for t in tools or [] %}<has>{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<' + m.role + '>' }}"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content | trim }}"
        "{% for c in m.tool_calls or [] %}<call>{{ c.function.arguments.city + '?' }}{% endfor %}"
        "</s>{% endfor %}" + OPEN
    ),
    # The system prompt goes before the last question.
    "moving": (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + ' ' if m is sameas asked[-1] else '' }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    # The last turn has a closing token of its own.
    "closing": (
        "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}{{ m.content }}"
        "{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}{% endfor %}" + OPEN
    ),
    # It opens a reply whether asked to or not.
    "eager": (
        "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}"
        "{{ m.content }}</s>{% endfor %}<bot>"
    ),
    "parts": (
        "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}"
        "{% for part in m.content %}{{ part.text }}{% endfor %}</s>{% endfor %}" + OPEN
    ),
    "dated": (
        "{{ bos_token }}{{ strftime_now('%d %b %Y') }}"
        "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}"
        "{{ m.content }}</s>{% endfor %}" + OPEN
    ),
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat_tokenizer(template, added="<s> $A"):
    tokenizer = tiny_tokenizer(added)
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer
