"""Prompts and chats to token ids, and new tokens back to text."""
