"""The syntaxes in which models write a tool call's arguments. Clients always get them as a JSON object."""
