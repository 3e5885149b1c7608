"""The only code that patches anything."""
