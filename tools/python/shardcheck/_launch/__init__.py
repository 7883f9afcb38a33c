"""Starts ranks that run Python code."""
