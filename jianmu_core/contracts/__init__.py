"""Plain data and protocols. Nothing here imports the rest of Jianmu."""
