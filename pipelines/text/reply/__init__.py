"""A chat model's reply: its reasoning, its answer and its tool calls, in the spelling of each family."""
