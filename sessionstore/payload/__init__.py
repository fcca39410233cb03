"""Payload files: each holds one segment's rows, and is a valid safetensors file."""
