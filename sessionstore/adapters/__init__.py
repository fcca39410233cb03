"""The store for other engines. Adapters use only its public calls."""
