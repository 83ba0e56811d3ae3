"""How attention is split over the ranks."""
