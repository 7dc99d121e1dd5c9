"""Answers a question from a folder of text files: python answer_from_files.py FOLDER "QUESTION"

An embedder finds passages that are near the question, a reranker picks the best of them, and a chat model reads those.
"""

import sys
from pathlib import Path

from stillshape import EmbeddingPipeline, RerankPipeline, TextGenerationPipeline

PASSAGE_WORDS, STRIDE, CANDIDATES, SOURCES = 90, 70, 20, 3

folder, question = Path(sys.argv[1]), sys.argv[2]
files, passages = [], []
for path in sorted(each for each in folder.rglob("*") if each.suffix in (".txt", ".md")):
    words = path.read_text(encoding="utf-8-sig", errors="replace").split()
    for start in range(0, len(words), STRIDE):
        files.append(path.relative_to(folder))
        passages.append(" ".join(words[start : start + PASSAGE_WORDS]))
if not passages:
    sys.exit(f"{folder} has no .txt or .md file with any text.")

embed = EmbeddingPipeline("sentence-transformers/all-MiniLM-L6-v2")
nearest = (embed(passages, truncate=True) @ embed(question)).argsort()[::-1][:CANDIDATES]

rerank = RerankPipeline("cross-encoder/ms-marco-MiniLM-L6-v2")
best = nearest[rerank(question, [passages[index] for index in nearest], truncate=True).argsort()[::-1][:SOURCES]]

notes = "\n\n".join(passages[index] for index in best)
messages = [{"role": "user", "content": f"Notes:\n{notes}\n\nFrom these notes, answer in one sentence: {question}"}]
for token in TextGenerationPipeline("HuggingFaceTB/SmolLM2-360M-Instruct", max_new_tokens=80).stream(messages):
    print(token.text, end="", flush=True)
print("\nSources:", ", ".join(dict.fromkeys(str(files[index]) for index in best)))
