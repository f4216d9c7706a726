"""From a reply's tokens to its text, reasoning and tool calls."""
