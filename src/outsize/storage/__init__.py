"""Big arrays in memory and in files; atomic, checksummed commits."""
