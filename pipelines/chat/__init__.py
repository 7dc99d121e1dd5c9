"""A chat, from its request to its token ids, and from its new tokens to reasoning, content and calls."""
