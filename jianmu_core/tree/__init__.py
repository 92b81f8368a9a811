"""One agent: its nodes, state, run context, runner and saved position."""
