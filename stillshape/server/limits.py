"""What clients may ask for. docs/serving.md states each of these, and the limits on schemas."""

BODY_BYTES = 2 << 20
COLLECTIONS = 1 << 16  # JSON lists and objects in a body. Empty ones take 30 times their bytes in memory
CHOICES = 16  # n
SEQUENCES = 64  # prompts times n
TEXTS = 2048  # to embed, or documents to rerank
MESSAGES = 4096
STOP_STRINGS = 64
STOP_CHARACTERS = 256
TOP_LOGPROBS = 20
UNCUT_TEXT_BYTES = 1 << 19  # that must be tokenized in one piece

LARGE_BODY_BYTES = 1 << 15  # past this, bodies are worked on one at a time, and share the next limit
LARGE_BODIES_BYTES = 32 << 20  # of all requests in progress
CONNECTIONS = 2048

HEADER_SECONDS = 20.0
SILENT_SECONDS = 10.0  # of a stream, before it shows that it is alive
STALL_SECONDS = 60.0  # to send a body, or to make room for more of a reply
KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first
