"""Where the rows of a table are. `base.Store` is the interface, and each other module a kind."""
