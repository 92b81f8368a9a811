"""The record of a node's `ctx` calls, and how a node that starts again is led through it."""
