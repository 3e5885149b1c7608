"""Each call that saves has a module here, which turns it into a `SaveRequest`. Nothing here patches anything."""
