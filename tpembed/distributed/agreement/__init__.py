"""How ranks share an error or compare what they were given, so that all of them raise or none does."""
