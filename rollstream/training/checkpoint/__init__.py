"""When a trainer is saved (`saver`), what is saved (`state`), and how it is stored (`files`)."""
