"""Text in, known messages and convs out. Nothing here looks at this machine."""
