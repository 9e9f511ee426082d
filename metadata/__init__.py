"""Service discovery: a registry of the live workers and of each model's spec, in etcd or in a local directory."""
