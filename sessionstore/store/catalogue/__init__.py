"""The SQLite catalogue. All of the store's SQL is in these modules."""
