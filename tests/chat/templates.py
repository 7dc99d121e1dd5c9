"""A small chat template of our own for each format of tool calls, so that all are tested on any machine."""

_TOOLS = "{% for each in tools or [] %}[tool]{{ each.function | tojson }}{% endfor %}"
_THINK = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"


def _chat(calls, end="<|im_end|>", reasoning="", macros="", asking="assistant:\n\n"):
    """`calls` writes `message.tool_calls`, where there are any."""
    return (
        f"{macros}{_TOOLS}{{% for message in messages %}}"
        f"{{{{ {asking!r} if message.role == 'assistant' else message.role + ':' }}}}{reasoning}"
        f"{{{{ message.content }}}}{{% if message.tool_calls %}}{calls}{{% endif %}}{end}{{% endfor %}}"
        f"{{{{ {asking!r} if add_generation_prompt }}}}"
    )


def _each_call(text, between=""):
    return (
        "{% for call in message.tool_calls %}{% set name, given = call.function.name, call.function.arguments %}"
        f"{{{{ {between!r} if not loop.first }}}}{text}{{% endfor %}}"
    )


def _elements(before_key, after_key, closing):
    value = "{{ item if item is string else item | tojson }}"
    return (
        f"{{% for key, item in given.items() %}}{{{{ {before_key!r} + key }}}}{after_key}{value}{closing}{{% endfor %}}"
    )


def _wide(name):
    return f"<\uff5ctool▁{name}\uff5c>"


_AS_JSON = """{"name": "{{ name }}", "arguments": {{ given | tojson }}"""
_GEMMA_VALUE = (
    "{% macro value(item) %}"
    """{% if item is string %}<|"|>{{ item }}<|"|>"""
    "{% elif item is mapping %}{{ '{' }}{% for key, inner in item | dictsort %}{{ ',' if not loop.first }}"
    "{{ key }}:{{ value(inner) }}{% endfor %}}"
    "{% elif item is sequence %}[{% for inner in item %}{{ ',' if not loop.first }}{{ value(inner) }}{% endfor %}]"
    "{% else %}{{ item | tojson }}{% endif %}{% endmacro %}"
)
_XML_ARGUMENTS = (
    "{% for key, item in given.items() %}<parameter={{ key }}>\n{{ item if item is string else item | tojson }}\n"
    "</parameter>\n{% endfor %}"
)
_PYTHON_ARGUMENTS = (
    "{% for key, item in given.items() %}{{ ', ' if not loop.first }}{{ key }}="
    "{{ item if item is boolean or item is none else item | tojson }}{% endfor %}"
)
_HARMONY = (
    f"{_TOOLS}{{% for message in messages %}}<|start|>{{{{ message.role }}}}"
    "{% if message.thinking %}<|channel|>analysis<|message|>{{ message.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if message.tool_calls %}"
    + _each_call("<|channel|>commentary to=functions.{{ name }} json<|message|>{{ given | tojson }}<|call|>")
    + "{% else %}{{ '<|channel|>final<|message|>' if message.role == 'assistant' else '<|message|>' }}"
    "{{ message.content }}<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
_ATEM = (
    f"{_TOOLS}{{% for message in messages %}}<|start|>{{{{ message.role }}}}{{% if message.reasoning_content %}}"
    " to=self<|message|>{{ message.reasoning_content }}<|eom|><|start|>assistant{% endif %}{% if message.tool_calls %}"
    + _each_call(
        ' to={{ name }}<|message|><atem:function_calls>\n<atem:invoke name="{{ name }}">'
        + _elements('\n<atem:parameter name="', '">', "</atem:parameter>")
        + "{{ '\\n' }}</atem:invoke>\n</atem:function_calls>",
        "<|eom|><|start|>assistant",
    )
    + "{% else %}{{ ' to=user' if message.role == 'assistant' }}<|message|>{{ message.content }}{% endif %}<|eot|>"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
_HERMES = _chat(_each_call(f"<tool_call>\n{_AS_JSON}}}\n</tool_call>", "\n"), reasoning=_THINK)
_ALTERNATING = (
    "{% for each in messages if each.role != 'tool' and not each.tool_calls %}"
    "{{ raise_exception('Roles must alternate') if each.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)
_HOISTING = "{% for each in messages if each.role == 'system' %}{{ each.content }}{% endfor %}"

OWN_TEMPLATES = {
    "Hermes JSON": _HERMES,
    "Qwen XML": _chat(
        _each_call(f"<tool_call>\n<function={{{{ name }}}}>\n{_XML_ARGUMENTS}</function>\n</tool_call>", "\n"),
        reasoning=_THINK,
    ),
    "Gemma": _chat(
        _each_call("<|tool_call>call:{{ name }}{{ value(given) }}<tool_call|>"),
        end="<turn|>",
        reasoning=_THINK.replace("<think>", "<|channel>thought\n").replace("</think>", "<channel|>"),
        macros=_GEMMA_VALUE,
    ),
    "Python list": _chat(
        f"<|tool_call_start|>[{_each_call(f'{{{{ name }}}}({_PYTHON_ARGUMENTS})', ', ')}]<|tool_call_end|>",
        reasoning=_THINK,
    ),
    "Harmony": _HARMONY,
    "Llama JSON": _chat(_each_call(_AS_JSON.replace("arguments", "parameters") + "}"), end="<|eot_id|>"),
    "Mistral's list": _chat(
        "[TOOL_CALLS][" + _each_call(_AS_JSON + ', "id": "{{ call.id }}"}', ", ") + "]", end="{{ eos_token }}"
    ),
    "Mistral with ids": _chat(
        _each_call("[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]{{ given | tojson }}"), end="{{ eos_token }}"
    ),
    "Mistral": _chat(_each_call("[TOOL_CALLS]{{ name }}[ARGS]{{ given | tojson }}"), end="{{ eos_token }}"),
    "GLM": _chat(
        _each_call(
            "<tool_call>{{ name }}" + _elements("<arg_key>", "</arg_key><arg_value>", "</arg_value>") + "</tool_call>"
        ),
        end="<|observation|>",
        reasoning=_THINK,
    ),
    "ATEM": _ATEM,
    "Nemotron's list": _chat(f"<TOOLCALL>[{_each_call(_AS_JSON + '}', ', ')}]</TOOLCALL>", end="<SPECIAL_12>"),
    "DeepSeek": _chat(
        _wide("calls▁begin")
        + _each_call(f"{_wide('call▁begin')}{{{{ name }}}}{_wide('sep')}{{{{ given | tojson }}}}{_wide('call▁end')}")
        + _wide("calls▁end"),
        reasoning=_THINK,
    ).removeprefix(_TOOLS),
    "narrow roles": _HERMES.replace(
        "in messages %}",
        "in messages if message is sameas messages[0] or message.role in ('user', 'assistant', 'tool') %}",
    ),
    "narrow order": _ALTERNATING
    + _HERMES.replace("{{ message.content }}", "{{ message.content if not message.tool_calls }}"),
    "narrow system": _HOISTING + _HERMES.replace("in messages %}", "in messages if message.role != 'system' %}"),
    "narrow tools": _HERMES.replace("each.function | tojson", "each.function.name ~ each.function.description"),
    "no calls": _chat(""),  # the format is known from the tokenizer's tokens, as Granite's list is
    "unknown calls": _chat(_each_call("<run>{{ name }} {{ given | tojson }}</run>")),
    "no tools": "{% for message in messages %}{{ message.content }}{% endfor %}",
}
