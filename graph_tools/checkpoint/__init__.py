"""Reading Hugging Face checkpoints without torch."""
