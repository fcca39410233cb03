"""Dispatcher on llama.cpp's server."""
