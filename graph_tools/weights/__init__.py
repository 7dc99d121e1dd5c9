"""The codes and bytes of stored weights. See docs/model-format.md."""
