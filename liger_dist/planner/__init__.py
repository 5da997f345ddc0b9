"""Estimate a step's memory, and choose the levels that fit."""
