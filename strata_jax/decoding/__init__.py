"""One step of speculative decoding, as pure functions over one state. Begin with step.py."""
