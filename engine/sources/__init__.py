"""Where a model's config, weights, tokenizer and template come from."""
