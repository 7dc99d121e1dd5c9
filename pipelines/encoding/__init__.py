"""Embedding and reranking: whole texts in, and a vector or a score out."""
