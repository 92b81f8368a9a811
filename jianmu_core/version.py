"""The version that all of Jianmu's distributions share."""

__version__ = "0.1.0"
