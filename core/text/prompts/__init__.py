"""From a chat to the tokens of its prompt."""
