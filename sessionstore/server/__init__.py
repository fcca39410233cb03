"""The OpenAI-compatible server and its chat page. Its routes are public; its Python names are not."""
