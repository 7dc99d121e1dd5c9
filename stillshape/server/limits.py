"""What one request may ask for. docs/serving.md states each of these, and the limits on schemas."""

BODY_BYTES = 2 << 20
CHOICES = 16  # n
SEQUENCES = 64  # prompts times n
MESSAGES = 4096
STOP_STRINGS = 16
STOP_CHARACTERS = 256
TOP_LOGPROBS = 20
STALL_SECONDS = 60.0  # to send a body, or to make room for more of a reply
