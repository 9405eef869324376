"""An HTTP server for one engine, with OpenAI's and Anthropic's interfaces. It needs the `server` extra."""
