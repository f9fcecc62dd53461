"""Numbered versions of a weight map, which one side publishes and any number follow."""
