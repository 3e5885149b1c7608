"""What goes to disk: names, conversions, dtypes and files. No data moves here."""
