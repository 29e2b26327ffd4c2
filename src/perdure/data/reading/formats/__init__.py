"""One reader for each format of file. Each gives records or images, and knows nothing of tasks."""
