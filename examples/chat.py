"""Two turns of a streamed conversation: python chat.py [MODEL]"""

import sys

from stillshape import TextGenerationPipeline

pipe = TextGenerationPipeline(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", max_new_tokens=40)
messages = []
for question in "Name a river in Europe.", "Which sea does it reach?":
    messages.append({"role": "user", "content": question})
    print(f"> {question}")
    for token in pipe.stream(messages):
        print(token.text, end="", flush=True)
    messages.append({"role": "assistant", "content": token.generation.text})
    print(f"\n({token.generation.timings.cached_tokens} prompt tokens were cached)")
