"""Text in, text out. Private: use `stillshape.TextGenerationPipeline`."""
