"""Speculation: guessing tokens, so that one step can check several. A guess never changes what is written."""
