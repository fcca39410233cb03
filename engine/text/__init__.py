"""Between text and tokens: the tokenizer, the template and the grammar of a reply."""
