"""The studies of the SLP paper, for any data. Each writes figures and CSV files into one folder."""
