"""The APIs. Each turns a client's request into the engine's, and the answer back.

All that take messages become one streamed chat completion, so that slots, thinking and the counts
work alike in each, on every engine.
"""
