"""Runs functions in the background, on threads, processes or a cluster."""
