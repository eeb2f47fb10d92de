"""Density-fitted MP2. Nothing is imported here: the command reads `xyz` before torch loads."""
