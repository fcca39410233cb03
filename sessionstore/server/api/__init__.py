"""HTTP: who is asking, what a request may hold, the routes and their answers."""
