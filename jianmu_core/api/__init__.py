"""The wiring of a session, and the classes through which programs use one."""
