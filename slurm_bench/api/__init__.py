"""The objects that users hold. They tie the stages together, so that no stage has to import a later one."""
