"""Payload files: each holds one segment's rows or one checkpoint, and is a valid safetensors file."""
