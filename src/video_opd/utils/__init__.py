"""Small tools that every package uses: errors, atomic files, progress and signals. No torch."""
