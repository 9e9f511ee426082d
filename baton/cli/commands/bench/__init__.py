"""`baton bench` and its subcommands."""
