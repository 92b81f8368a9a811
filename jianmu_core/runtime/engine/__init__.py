"""Agents and their mail: who exists, who runs next, and what happens when a run fails."""
