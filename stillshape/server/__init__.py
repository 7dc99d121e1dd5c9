"""The OpenAI-compatible server behind `stillshape serve`. See docs/serving.md."""
