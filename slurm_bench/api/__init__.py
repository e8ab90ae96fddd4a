"""This layer holds the objects that users work with. They tie the layers together, so that none imports a later one."""
