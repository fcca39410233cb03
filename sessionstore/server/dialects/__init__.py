"""Other APIs' requests and answers. A dialect only translates."""
