"""Many agents: mailboxes, routing, the scheduler, commits, supervision, events and snapshots."""
