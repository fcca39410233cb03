"""Messages, tools, templates and history, the same for every back end."""
