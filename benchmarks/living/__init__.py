"""Tables that admit, evict and publish while they train."""
