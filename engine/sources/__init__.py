"""Where a model's config and weights come from."""
