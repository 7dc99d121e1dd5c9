"""A tool loop with OpenAI's client: python agent.py [URL]

Start the server first: stillshape serve ibm-granite/granite-4.0-350m
"""

import json
import sys

from openai import OpenAI


def get_weather(city):
    return f"It is 17 degrees and foggy in {city}."


WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}

client = OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="unused")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]
for _ in range(4):
    reply = client.chat.completions.create(
        model=model, messages=messages, tools=[{"type": "function", "function": WEATHER}], temperature=0
    )
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        print(message.content)
        break
    for call in message.tool_calls:
        print(f"{call.function.name}({call.function.arguments})")
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
