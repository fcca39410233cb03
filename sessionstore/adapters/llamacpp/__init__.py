"""Keep the slots of llama.cpp's server in the store. It is used through `sessionstore serve`."""
