"""The text pipeline: chat templates, tokenization, detokenization, stop matching, and reasoning and tool parsers."""
