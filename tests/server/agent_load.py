"""The load's requests with tools, on each of the three chat routes."""

import json

from tests.server.harness import CHAT, MESSAGES, RESPONSES
from tests.support.scripted import object_of, tool


def plan_with_tools(chance, text):
    """The route, the body, and the library's prompt and options for the same thing."""
    # Far more schemas than the server keeps compiled.
    shape = object_of(n={"type": "integer", "minimum": 0, "maximum": chance.randrange(1000)})
    messages, count, seed = [{"role": "user", "content": text}], chance.randint(1, 60), chance.randrange(1000)
    choice, off = chance.choice(["auto", "required"]), {"chat_template_kwargs": {"enable_thinking": False}}
    function = tool("f", shape)["function"]
    shared = {"seed": seed, "cache_salt": chance.choice([None, "a", "b"]), **off}
    bodies = {
        CHAT: {"messages": messages, "tools": [tool("f", shape)], "tool_choice": choice, "max_tokens": count},
        RESPONSES: {"input": text, "tools": [{"type": "function", **function}], "tool_choice": choice},
        MESSAGES: {"messages": messages, "tool_choice": {"type": "any" if choice == "required" else choice}},
    }
    bodies[RESPONSES]["max_output_tokens"] = bodies[MESSAGES]["max_tokens"] = count
    bodies[MESSAGES]["tools"] = [{"name": "f", "description": function["description"], "input_schema": shape}]
    path = chance.choice(list(bodies))
    options = {"tools": [tool("f", shape)], "tool_choice": choice, "deterministic": False, "max_new_tokens": count}
    return path, bodies[path] | shared | {"stream": chance.random() < 0.5}, messages, options | shared


def content_and_arguments(path, answer, streamed):
    """The reply's text, and the arguments of its calls, of which the last may be cut short."""
    if path == RESPONSES:
        items = (answer.events[-1]["response"] if streamed else answer.json)["output"]
        texts = [item["content"][0]["text"] for item in items if item["type"] == "message"]
        return "".join(texts), _whole([item["arguments"] for item in items if item["type"] == "function_call"])
    if path == MESSAGES and not streamed:
        blocks = answer.json["content"]
        return "".join(each.get("text", "") for each in blocks), [each["input"] for each in blocks if "input" in each]
    if path == MESSAGES:
        assert answer.events[-1]["type"] == "message_stop"
        deltas = [(event["index"], event["delta"]) for event in answer.events if event["type"] == "content_block_delta"]
        texts = [delta.get("text", "") for _, delta in deltas]
        pieces = [(index, delta["partial_json"]) for index, delta in deltas if "partial_json" in delta]
    else:
        choices = [reply["choices"][0] for reply in (answer.events[:-1] if streamed else [answer.json])]
        deltas = [choice.get("message") or choice["delta"] for choice in choices]
        texts = [delta.get("content") or "" for delta in deltas]
        calls = [pair for delta in deltas for pair in enumerate(delta.get("tool_calls", []))]
        pieces = [(call.get("index", place), call["function"]["arguments"]) for place, call in calls]
    return "".join(texts), _whole(["".join(text for at, text in pieces if at == place) for place in dict(pieces)])


def _whole(arguments):
    return [json.loads(text) for text in arguments if text.endswith("}")]
