"""Guess a reply's next tokens, so that one pass of the model can confirm several. No guess changes the reply."""
