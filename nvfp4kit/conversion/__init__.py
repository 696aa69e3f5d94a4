"""Turns a dense checkpoint into a packed one."""
