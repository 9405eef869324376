"""Runs one request under several placements, and compares the streams."""
