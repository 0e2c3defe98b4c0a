"""One model definition to generate, embed, score and train at any layout."""
