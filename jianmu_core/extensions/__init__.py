"""What users and plugins give a runtime: options, roles, tools and hooks."""
