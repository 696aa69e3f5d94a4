"""Prompts to tokens and text."""
