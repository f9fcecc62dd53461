"""Stores that are reached over a network: object stores, HTTP and the Hugging Face Hub."""
