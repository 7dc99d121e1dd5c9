"""XLM-RoBERTa: RoBERTa with another tokenizer."""

from stillshape.patches.roberta import describe

__all__ = ["describe"]
