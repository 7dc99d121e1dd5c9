"""Tiny chat models with any template and control tokens, and a way to put words in their mouths."""

import contextlib
from unittest import mock

from tokenizers import AddedToken

from stillshape.pipelines.scheduling.requests import GenerationRequest
from tests.support.tiny import build_model, build_tokenizer

LENGTH = 8192
THINK_AND_CALL = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<result>")
# Ours, in the manner of Hermes: it reasons unless told not to, and writes calls as JSON between tags.
AGENT_TEMPLATE = (
    "{% for tool in tools or [] %}[tool]{{ tool.function | tojson }}{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}:{{ '<result>' if message.role == 'tool' }}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}"
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


def chat_checkpoint(
    folder, template=AGENT_TEMPLATE, added=THINK_AND_CALL, special=("<|turn|>",), ends=(), length=LENGTH, **settings
):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens([AddedToken(name, special=False, normalized=False) for name in added])
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in (*special, *ends)], True)
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    end_ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(ends))]
    model = build_model("llama", vocab_size=352, max_position_embeddings=length, eos_token_id=end_ids)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def saying(tokenizer, script):
    """Every sequence much prefers these tokens, or this text's, and then its end. Masks still have the last word."""
    token_ids = tokenizer.encode(script, add_special_tokens=False) if isinstance(script, str) else script
    token_ids = [*token_ids, *tokenizer.named_token("eos_token")]
    receive = GenerationRequest.receive

    def biased(request, logits):
        logits = logits.copy()
        logits[token_ids[min(len(request._pieces), len(token_ids) - 1)]] += 1000
        receive(request, logits)

    with mock.patch.object(GenerationRequest, "receive", biased):
        yield


def tool(name, parameters=None, **fields):
    shape = {"type": "object", "properties": {}} if parameters is None else parameters
    return {"type": "function", "function": {"name": name, "description": "Does it", "parameters": shape, **fields}}


def object_of(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def calls_of(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
