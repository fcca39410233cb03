"""A GGUF file as a model's source. Its settings and tensors get the names that the families know."""
