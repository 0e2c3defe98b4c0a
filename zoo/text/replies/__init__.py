"""From a reply's tokens to a chat message, with its reasoning and tool calls."""
