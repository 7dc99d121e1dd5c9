"""Writing the portable form: static graphs in standard operators. See docs/rewrite.md."""
