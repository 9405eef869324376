"""Decoding state, sampling, prompt reading and the round."""
