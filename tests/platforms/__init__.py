"""Runs the client's tests on other Pythons, from the built wheel and against a real server on this one."""
