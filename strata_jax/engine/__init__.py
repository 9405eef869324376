"""The engine: slots, scheduling and conversations."""
