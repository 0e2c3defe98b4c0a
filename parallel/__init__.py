"""How a model is split over ranks. Knows no architecture and no file format."""
