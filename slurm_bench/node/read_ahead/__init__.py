"""The program that reads a model's weights into a node's page cache while the engine is still starting."""
