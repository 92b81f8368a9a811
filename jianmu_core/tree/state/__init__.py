"""An agent's state: committed values, a node's private draft, and the optional schema."""
