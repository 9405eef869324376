"""Device capabilities, roles, the memory plan and the expert cache. Plans are pure functions."""
