"""An HTTP server for one engine, with OpenAI's interface. It needs the `server` extra."""
