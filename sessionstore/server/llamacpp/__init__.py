"""Turns on llama.cpp's server."""
