"""The public contraction calls: they validate once, plan through the cache and choose an executor."""
