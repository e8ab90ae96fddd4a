"""This layer imports other tools' files as recipes, and exports points and results in other formats."""
