"""Each front end turns a call into a `SaveJob`. Nothing here patches anything."""
