"""The learning studies behind docs/results.md. Each fills its CSVs in results/, and `page` reports them."""
