"""The role that receives KV and writes answers."""
