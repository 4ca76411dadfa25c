"""Configs, the command line and reports: the only part that knows about the terminal."""
