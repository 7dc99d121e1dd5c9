"""A two-step tool loop with each client, given only the address: python tool_loops.py URL MODEL CLIENT...

It imports nothing of ours, so that it runs in an environment that has the frameworks.
"""

import asyncio
import json
import os
import sys

os.environ |= {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1", "PYDANTIC_AI_NO_BANNER": "1"}

URL, MODEL, *CLIENTS = sys.argv[1:]
OPENAI = {"base_url": f"{URL}/v1", "api_key": "unused"}
QUESTION = "What is the weather in Lisbon?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "Get the current weather in a city."}
asked = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return f"It is 17 degrees and foggy in {city}."


def openai_chat(streams):
    import openai

    api, messages = openai.OpenAI(**OPENAI).chat.completions, [{"role": "user", "content": QUESTION}]
    given = {
        "model": MODEL,
        "tools": [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}],
        "temperature": 0,
    }
    for _ in range(3):
        if streams:
            with api.stream(messages=messages, **given) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = api.create(messages=messages, **given).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_responses(streams):
    import openai

    api, items = openai.OpenAI(**OPENAI).responses, [{"role": "user", "content": QUESTION}]
    given = {"model": MODEL, "tools": [{"type": "function", **NAMED, "parameters": SCHEMA}], "temperature": 0}
    for _ in range(3):
        if streams:
            with api.stream(input=items, **given) as stream:
                response = stream.get_final_response()
        else:
            response = api.create(input=items, **given)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            result = get_weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def anthropic_messages(streams):
    import anthropic

    api, messages = (
        anthropic.Anthropic(base_url=URL, api_key="unused").messages,
        [{"role": "user", "content": QUESTION}],
    )
    given = {"model": MODEL, "tools": [NAMED | {"input_schema": SCHEMA}], "max_tokens": 200}
    given["extra_body"] = {"temperature": 0}
    for _ in range(3):
        if streams:
            with api.stream(messages=messages, **given) as stream:
                message = stream.get_final_message()
        else:
            message = api.create(messages=messages, **given)
        if message.stop_reason != "tool_use":
            return message.content[0].text
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": each.id, "content": get_weather(**each.input)} for each in calls
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def _langchain(model, streams):
    from langchain.agents import create_agent

    agent, given = create_agent(model, [get_weather]), {"messages": [{"role": "user", "content": QUESTION}]}
    if not streams:
        return agent.invoke(given)["messages"][-1].text
    chunks = agent.stream(given, stream_mode="messages")
    return "".join(chunk.text for chunk, about in chunks if about["langgraph_node"] == "model")


def langchain_chat(streams):
    from langchain_openai import ChatOpenAI

    return _langchain(ChatOpenAI(model=MODEL, temperature=0, **OPENAI), streams)


def langchain_responses(streams):
    from langchain_openai import ChatOpenAI

    return _langchain(ChatOpenAI(model=MODEL, temperature=0, use_responses_api=True, **OPENAI), streams)


def langchain_messages(streams):
    from langchain_anthropic import ChatAnthropic

    return _langchain(ChatAnthropic(model=MODEL, base_url=URL, api_key="unused", temperature=0), streams)


def _pydantic_ai(model, streams, **settings):
    from pydantic_ai import Agent

    agent = Agent(model, tools=[get_weather], model_settings={"temperature": 0, **settings})

    async def run():
        if not streams:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return "".join([text async for text in result.stream_text(delta=True)])

    return asyncio.run(run())


def pydantic_ai_chat(streams):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return _pydantic_ai(OpenAIChatModel(MODEL, provider=OpenAIProvider(**OPENAI)), streams)


def pydantic_ai_responses(streams):
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return _pydantic_ai(OpenAIResponsesModel(MODEL, provider=OpenAIProvider(**OPENAI)), streams)


def pydantic_ai_messages(streams):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=URL, api_key="unused"))
    # For later versions of the API it sends no temperature, and the answer would be sampled.
    return _pydantic_ai(model, streams, extra_headers={"anthropic-version": "2023-06-01"})


def _agents_sdk(model_class, streams):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def run():
        model, settings = getattr(agents, model_class)(MODEL, openai.AsyncOpenAI(**OPENAI)), agents.ModelSettings(0)
        agent = agents.Agent("Weather", model=model, tools=[agents.function_tool(get_weather)], model_settings=settings)
        if not streams:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result.final_output

    return asyncio.run(run())


def agents_sdk_chat(streams):
    return _agents_sdk("OpenAIChatCompletionsModel", streams)


def agents_sdk_responses(streams):
    return _agents_sdk("OpenAIResponsesModel", streams)


for client in CLIENTS:
    for streamed in False, True:
        asked.clear()
        answer = globals()[client](streamed)
        print(f"{client}, {'streamed' if streamed else 'whole'}: {asked} {answer!r}", flush=True)
        assert asked == ["Lisbon"] and "17" in answer
