"""The serving core: a request from its prompt to its deltas, with no HTTP and no API's reply shapes."""
