"""Small pieces that the store and the layers above it share."""
