"""The SQLite catalogue. All of the store's SQL is in these modules, and no other passes a condition in."""
