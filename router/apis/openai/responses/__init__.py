"""The Responses API: one more rendering of a conversation, and its life in the store."""
