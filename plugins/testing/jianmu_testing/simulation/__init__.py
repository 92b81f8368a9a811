"""Running a team through every crash and many orders of events, in virtual time."""
