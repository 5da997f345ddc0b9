"""Recognise modules by what they compute, swap their forward, report, undo."""
