"""What goes to disk: names, conversions, dtypes and files. Nothing here talks to another rank."""
