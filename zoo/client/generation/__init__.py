"""From a prompt to a request for the engine, and from the engine's reports to an output."""
